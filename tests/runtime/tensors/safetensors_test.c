/* Tensor sets, and their files and shards. */
#include <unistd.h>

#include "tests/support/support.h"

static f8_tensors *set;

static void open_set(void) {
    CHECK(f8_tensors_create(&set, error));
}

static void close_set(void) {
    f8_tensors_destroy(set);
    remove_scratch();
}

TestSuite(safetensors, .init = open_set, .fini = close_set);

/* The data are the bytes 0x38, 0x39 and so on. */
static const char *file_with(const char *name, const char *header, size_t data_bytes) {
    uint64_t length = strlen(header);
    char *bytes = kept(8 + length + data_bytes + 1);
    memcpy(bytes, &length, 8);
    memcpy(bytes + 8, header, length + 1);
    for (size_t i = 0; i < data_bytes; i++)
        bytes[8 + length + i] = (char)(0x38 + i);
    return write_bytes(name, bytes, 8 + length + data_bytes);
}

#define ENTRY(name, dtype, shape, begin, end) \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":[" shape "],\"data_offsets\":[" #begin "," #end "]}"

Test(safetensors, every_dtype_and_odd_shapes_survive_a_round_trip) {
    for (f8_dtype dtype = 0; f8_dtype_name(dtype); dtype++) {
        f8_tensor tensor = {NULL, dtype, 2, {3, 1 + dtype}};
        CHECK(f8_tensors_allocate(set, f8_dtype_name(dtype), &tensor, error));
        memset(tensor.data, 1 + (int)dtype, (size_t)f8_tensor_count(&tensor) * f8_dtype_size(dtype));
    }
    float number = 2.5F;
    CHECK(f8_tensors_put(set, "scalar \"é\"", &(f8_tensor){&number, F8_F32}, error));
    CHECK(f8_tensors_put(set, "empty", &(f8_tensor){NULL, F8_BF16, 2, {0, 4}}, error));
    CHECK(f8_tensors_save(set, scratch_path("all"), error));
    const char *header = read_file(scratch_path("all"), NULL) + 8;
    cr_expect(strstr(header, "\"F8_E4M3\"") && strstr(header, "\"F8_E5M2\"") && strstr(header, "\"F8_E8M0\""));
    f8_tensors *loaded;
    CHECK(f8_tensors_create(&loaded, error));
    CHECK(f8_tensors_load(loaded, scratch_path("all"), error));
    expect_same_bits(set, loaded, "a round trip");
    cr_expect(tensor_in(loaded, "e8m0").dtype == F8_E8M0 && tensor_in(loaded, "empty").shape[1] == 4);
    *(float *)tensor_in(loaded, "scalar \"é\"").data = 9;
    CHECK(f8_tensors_load(loaded, scratch_path("all"), error));
    expect_same_bits(set, loaded, "a write to mapped data");
    f8_tensors_destroy(loaded);
}

Test(safetensors, fp8_converts_and_unaligned_data_are_aligned) {
    CHECK(f8_tensors_load(set,
                          file_with("f",
                                    "{" ENTRY("a", "F8_E4M3", "1", 0, 1) "," ENTRY("b", "F32", "", 1, 5) "," ENTRY(
                                        "c", "F32", "", 6, 10) "," ENTRY("e", "F8_E8M0", "", 5, 6) "}  ",
                                    10),
                          error));
    cr_expect((uintptr_t)tensor_in(set, "b").data % 4 == 0 && (uintptr_t)tensor_in(set, "c").data % 4 == 0);
    cr_expect_arr_eq(tensor_in(set, "c").data, "\x3E\x3F\x40\x41", 4);
    CHECK(f8_tensors_convert(set, "a", F8_F32, error));
    CHECK(f8_tensors_convert(set, "e", F8_F32, error));
    cr_expect(*(float *)tensor_in(set, "a").data == 1 && *(float *)tensor_in(set, "e").data == 0x1p-66F);
}

Test(safetensors, integers_convert_only_if_they_fit) {
    int64_t ids[] = {-100, 1L << 31};
    CHECK(f8_tensors_put(set, "ids", &(f8_tensor){ids, F8_I64, 1, {2}}, error));
    CHECK_FAILS(f8_tensors_convert(set, "ids", F8_I32, error), F8_ERROR_TENSOR, "element 1 of 'ids' is 2147483648");
    CHECK_FAILS(f8_tensors_convert(set, "ids", F8_F32, error), F8_ERROR_TENSOR, "does not convert to f32");
    CHECK_FAILS(f8_tensors_convert(set, "idz", F8_I32, error), F8_ERROR_TENSOR, "did you mean 'ids'?");
}

Test(safetensors, a_bad_file_is_refused_by_its_cause_and_adds_nothing) {
    static const struct {
        const char *header;
        size_t data_bytes;
        const char *words;
    } cases[] = {
        {"{" ENTRY("a", "F32", "2", 0, 8) "}", 5, "truncated: 3 bytes are missing, from 'a' on"},
        {"{" ENTRY("a", "F32", "2", 0, 8) "}", 9, "1 bytes follow the last tensor"},
        {"{" ENTRY("a", "F32", "3", 0, 8) "}", 8, "takes 12 bytes, but its data_offsets span 8"},
        {"{" ENTRY("a", "F32", "-2", 0, 8) "}", 8, "negative"},
        {"{" ENTRY("a", "F32", "4294967296,4294967296", 0, 0) "}", 0, "past the limit"},
        {"{" ENTRY("a", "F32", "1", 4, 0) "}", 4, "lacks a valid"},
        {"{" ENTRY("a", "F32", "1", 0, 4) "," ENTRY("b", "F32", "1", 2, 6) "}", 6, "'b' overlap"},
        {"{" ENTRY("a", "F32", "1", 0, 4) "," ENTRY("b", "F32", "1", 5, 9) "}", 9, "follow a gap"},
        {"{" ENTRY("a", "F32", "1", 0, 4) "," ENTRY("a", "F32", "1", 4, 8) "}", 8, "'a' follow a gap"},
        {"{" ENTRY("a\\u0000b", "F32", "1", 0, 4) "}", 4, "\\u0000 is not supported"},
        {"{\"a\":", 0, "not valid JSON"},
        {"[]", 0, "not a safetensors file"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        CHECK_FAILS(f8_tensors_load(set, file_with("f", cases[i].header, cases[i].data_bytes), error), F8_ERROR_FORMAT,
                    cases[i].words);
    CHECK_FAILS(f8_tensors_load(set, file_with("f", "{" ENTRY("a", "F8_E4M3FNUZ", "1", 0, 1) "}", 1), error),
                F8_ERROR_UNSUPPORTED, "F8_E4M3FNUZ");
    CHECK_FAILS(f8_tensors_load(set, write_text("f", ""), error), F8_ERROR_FORMAT, "only 0 bytes");
    CHECK_FAILS(f8_tensors_load(set, write_bytes("f", "\xFF\0\0\0\0\0\0\0{}", 10), error), F8_ERROR_FORMAT,
                "within its header");
    CHECK_FAILS(f8_tensors_load(set, write_text("f", "version https://git-lfs.github.com/spec/v1\n"), error),
                F8_ERROR_FORMAT, "Git LFS");
    CHECK_FAILS(f8_tensors_load(set, scratch_path("absent"), error), F8_ERROR_IO, "No such file");
    cr_expect_eq(f8_tensors_count(set), 0);
}

static const char *index_with(const char *entries) {
    return write_text("model.safetensors.index.json", text_of("{\"metadata\": {}, \"weight_map\": {%s}}", entries));
}

Test(safetensors, shards_load_through_their_index) {
    file_with("one", "{" ENTRY("a", "U8", "1", 0, 1) "," ENTRY("b", "U8", "1", 1, 2) "}", 2);
    file_with("two", "{" ENTRY("b", "U8", "1", 0, 1) "}", 1);
    CHECK_FAILS(f8_tensors_load(set, index_with("\"a\": \"one\", \"b\": \"three\""), error), F8_ERROR_IO,
                "three is missing");
    CHECK_FAILS(f8_tensors_load(set, index_with("\"a\": \"two\""), error), F8_ERROR_FORMAT,
                "places 'a' in two, which does not hold it");
    CHECK_FAILS(f8_tensors_load(set, index_with("\"a\": \"../one\""), error), F8_ERROR_FORMAT, "own folder");
    cr_expect_eq(f8_tensors_count(set), 0);
    index_with("\"a\": \"one\", \"b\": \"two\"");
    CHECK(f8_tensors_load(set, scratch_path(""), error));
    cr_expect(f8_tensors_count(set) == 2 && *(uint8_t *)tensor_in(set, "b").data == 0x38);
}

Test(safetensors, a_later_shard_may_repeat_a_tensor_only_with_the_same_values) {
    file_with("1", "{" ENTRY("a", "U8", "1", 0, 1) "}", 1);
    file_with("2", "{" ENTRY("b", "U8", "1", 0, 1) "," ENTRY("a", "U8", "1", 1, 2) "}", 2);
    const char *index = index_with("\"b\": \"2\", \"a\": \"1\"");
    CHECK_FAILS(f8_tensors_load(set, index, error), F8_ERROR_FORMAT, "places 'a' in 1, but transformers would take");
    file_with("2", "{" ENTRY("a", "U8", "1", 0, 1) "," ENTRY("b", "U8", "1", 1, 2) "}", 2);
    CHECK(f8_tensors_load(set, index, error));
    cr_expect_eq(f8_tensors_count(set), 2);
}

Test(safetensors, reloading_keeps_only_the_last_mapping) {
    const char *path = file_with("batch", "{" ENTRY("a", "U8", "1", 0, 1) "}", 1);
    for (int i = 0; i < 5; i++)
        CHECK(f8_tensors_load(set, path, error));
    cr_expect_str_eq(shell(text_of("grep -c batch /proc/%d/maps", getpid())).out, "1\n");
}

Test(safetensors, part_of_an_owned_tensor_can_take_its_place) {
    f8_tensor tensor = {NULL, F8_I32, 1, {1 << 20}};
    CHECK(f8_tensors_allocate(set, "a", &tensor, error));
    ((int32_t *)tensor.data)[4] = 7;
    CHECK(f8_tensors_put(set, "a", &(f8_tensor){(int32_t *)tensor.data + 4, F8_I32, 1, {1}}, error));
    cr_expect_eq(*(int32_t *)tensor_in(set, "a").data, 7);
}
