#include "cli/token_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <wctype.h>

#include "cli/example_file.h"
#include "cli/hash.h"

static const char npy_magic[] = "\x93NUMPY";
enum { MAGIC_BYTES = sizeof npy_magic - 1, VERSION_BYTES = 2, LONGEST_HEADER = 4096 };
enum {
    SAMPLE_SIZE = 1 << 16, /* the ids from which a file's kind is told */
    FEWEST_FOR_A_PATTERN = 16,
    FEWEST_FOR_WIDE_TEXT = 64,
    FEWEST_WITH_NO_SPACE = 4096, /* all but one in forty of the ids below 65,536 are characters too */
    MOST_SPECIAL_TOKENS = 256    /* by which a vocabulary may pass what its ids' type can hold */
};

enum { LEARNED_BIT = 31 }; /* of a token in an example file */

static int64_t stored_at(const TokenFile *file, int64_t index) {
    const unsigned char *bytes = file->data + index * file->size;
    bool is_negative = file->is_signed && bytes[file->is_big_endian ? 0 : file->size - 1] >= 0x80;
    uint64_t bits = is_negative ? UINT64_MAX : 0;
    for (int i = 0; i < file->size; i++)
        bits = bits << 8 | bytes[file->is_big_endian ? i : file->size - 1 - i];
    return (int64_t)bits;
}

int64_t token_at(const TokenFile *file, int64_t index) {
    return file->examples.count ? stored_at(file, index) & INT32_MAX : stored_at(file, index);
}

bool token_is_learned(const TokenFile *file, int64_t index) {
    return !file->examples.count || stored_at(file, index) >> LEARNED_BIT;
}

void token_file_release_pages(const TokenFile *file) {
    madvise(file->mapping, file->mapped_bytes, MADV_DONTNEED);
}

void token_file_pass(const TokenFile *file, int64_t index) {
    if ((index + 1) % (1 << 18) == 0)
        token_file_release_pages(file);
}

static f8_status map_file(Model *model, const char *path, TokenFile *file) {
    struct stat info = {0};
    int descriptor = open(path, O_RDONLY | O_NONBLOCK);
    bool is_open = descriptor >= 0 && !fstat(descriptor, &info), has_bytes = S_ISREG(info.st_mode) && info.st_size > 0;
    void *mapping =
        is_open && has_bytes ? mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0) : NULL;
    int cause = errno;
    if (descriptor >= 0)
        close(descriptor);
    if (!is_open || mapping == MAP_FAILED)
        return model_fail(model, F8_ERROR_IO, "cannot read %s: %s", path, strerror(cause));
    if (!mapping)
        return model_fail(model, F8_ERROR_FORMAT, "the token file %s is %s", path,
                          S_ISREG(info.st_mode) ? "empty" : "not a regular file");
    *file = (TokenFile){mapping, (size_t)info.st_size, mapping, .path = path, .info = info};
    return F8_OK;
}

/* What follows a key of the header's dictionary. */
static const char *value_of(const char *header, const char *key) {
    const char *found = strstr(header, key);
    return found ? found + strlen(key) + strspn(found + strlen(key), "'\": (") : "";
}

/* The elements of a shape such as "3, 5)", and how many of its axes are longer than 1; negative if it is not one. */
static int64_t count_elements(const char *shape, int *long_axes) {
    int64_t count = 1;
    for (char *end; *shape != ')'; shape = end + strspn(end, "L, ")) {
        int64_t size = strtoll(shape, &end, 10);
        if (end == shape || size < 0 || __builtin_mul_overflow(count, size, &count))
            return -1;
        *long_axes += size > 1;
    }
    return count;
}

static f8_status read_npy_header(Model *model, const char *path, TokenFile *file) {
    /* After the version comes the header's length, little-endian: two bytes in version 1, and four since. */
    bool is_version_1 = file->mapped_bytes <= MAGIC_BYTES || file->data[MAGIC_BYTES] <= 1;
    size_t start = MAGIC_BYTES + VERSION_BYTES + (is_version_1 ? 2 : 4), length = 0;
    for (size_t at = start - 1; start <= file->mapped_bytes && at >= MAGIC_BYTES + VERSION_BYTES; at--)
        length = length << 8 | file->data[at];
    if (start + length > file->mapped_bytes)
        return model_fail(model, F8_ERROR_FORMAT, "the token file %s is truncated, within its header", path);
    char header[LONGEST_HEADER + 1] = "";
    memcpy(header, file->data + start, length < LONGEST_HEADER ? length : LONGEST_HEADER);

    const char *type = value_of(header, "descr");
    int long_axes = 0;
    file->count = count_elements(value_of(header, "shape"), &long_axes);
    if (file->count < 0 || !*type)
        return model_fail(model, F8_ERROR_FORMAT, "the token file %s has a damaged .npy header", path);
    if (strlen(type) < 4 || !strchr("iu", type[1]) || !strchr("1248", type[2]) || !strchr("'\"", type[3]))
        return model_fail(model, F8_ERROR_FORMAT, "the token file %s holds '%.*s', and tokens are integers", path,
                          (int)strcspn(type, "'\""), type);
    if (long_axes > 1 && *value_of(header, "fortran_order") == 'T')
        return model_fail(model, F8_ERROR_FORMAT, "the token file %s is in Fortran order; save it row by row", path);
    file->is_big_endian = type[0] == '>';
    file->is_signed = type[1] == 'i';
    file->size = type[2] - '0';
    file->data += start + length;
    int64_t present = (int64_t)(file->mapped_bytes - start - length) / file->size;
    if (present < file->count)
        return model_fail(model, F8_ERROR_FORMAT,
                          "the token file %s is truncated: it has %" PRId64 " of its %" PRId64 " tokens", path, present,
                          file->count);
    if (present > file->count)
        return model_fail(model, F8_ERROR_FORMAT,
                          "the token file %s has more than its array of %" PRId64
                          " tokens; join arrays before saving them",
                          path, file->count);
    return file->count ? F8_OK : model_fail(model, F8_ERROR_FORMAT, "the token file %s is empty", path);
}

static bool starts_with(const TokenFile *file, size_t offset, const char *bytes, size_t size) {
    return file->mapped_bytes >= offset + size && !memcmp(file->data + offset, bytes, size);
}

/* What is given by mistake in place of tokens, and whatever its type is said to be. */
static f8_status refuse_other_formats(Model *model, const char *path, const TokenFile *file) {
#define MAGIC(bytes) bytes, sizeof(bytes) - 1
    static const char pickle[] = "a Python pickle; use numpy.save";
    static const struct {
        size_t offset;
        const char *magic;
        size_t size;
        const char *what;
    } formats[] = {
        {0, MAGIC("version https://git-lfs"), "a Git LFS pointer, not the data; fetch it with 'git lfs pull'"},
        {0, MAGIC("PK\x03\x04"), "a zip archive, such as numpy.savez and torch.save write; use numpy.save"},
        {4, MAGIC("\0\0\0\0{\""), "a safetensors file; use numpy.save"},
        {0, MAGIC("\x89HDF\r\n"), "an HDF5 file; use numpy.save"},
        {0, MAGIC("PAR1\x15"), "a Parquet file; use numpy.save"},
        {0, MAGIC("ARROW1\0"), "an Arrow file; use numpy.save"},
        {0, MAGIC("\x80\x05\x95"), pickle},
        {0, MAGIC("\x80\x04\x95"), pickle},
        {0, MAGIC("\x80\x03]q\0"), pickle}, /* these protocols have no frames: a list, a dict or an array follows */
        {0, MAGIC("\x80\x02]q\0"), pickle},
        {0, MAGIC("\x80\x03}q\0"), pickle},
        {0, MAGIC("\x80\x02}q\0"), pickle},
        {2, MAGIC("cnumpy"), pickle},
        {0, MAGIC("\x80\x02\x8A\x0A\x6C\xFC"), pickle}, /* torch.save before 1.6 */
        {0, MAGIC("\x88\xD8\x34\x01"), "llm.c's, with a header of 1,024 bytes; 'tail -c +1025' leaves ids of u16"},
        {0, MAGIC("\xA1\xD9\x34\x01"), "llm.c's, with a header of 1,024 bytes; 'tail -c +1025' leaves ids of u32"},
        {0, MAGIC("MMIDIDX\0"), "the index of a Megatron data set; give its .bin"},
        {0, MAGIC("\x1F\x8B\x08\x00"), "compressed with gzip; unpack it"},
        {0, MAGIC("\x1F\x8B\x08\x08"), "compressed with gzip; unpack it"},
        {0, MAGIC("\x28\xB5\x2F\xFD"), "compressed with zstd; unpack it"},
        {0, MAGIC("\xFD\x37zXZ\0"), "compressed with xz; unpack it"},
    };
#undef MAGIC
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
        if (starts_with(file, formats[i].offset, formats[i].magic, formats[i].size))
            return model_fail(model, F8_ERROR_FORMAT, "%s is %s", path, formats[i].what);
    size_t length = strlen(path);
    if (length > 7 && !strcasecmp(path + length - 7, ".f8data"))
        return model_fail(model, F8_ERROR_FORMAT, "the example file %s is truncated or damaged, from its start", path);
    if (length > 4 && !strcasecmp(path + length - 4, ".npy"))
        return model_fail(model, F8_ERROR_FORMAT,
                          "the token file %s is truncated or damaged: it does not start as a .npy does", path);
    return F8_OK;
}

static int64_t sample_count(const TokenFile *file) {
    return file->count < SAMPLE_SIZE ? file->count : SAMPLE_SIZE;
}

static TokenFile read_as(const TokenFile *file, int size, bool is_big_endian) {
    return (TokenFile){
        .data = file->data, (int64_t)file->mapped_bytes / size, .size = size, .is_big_endian = is_big_endian};
}

/* Of any encoding with units of that size. Escapes colour a terminal's text, and surrogates pair up in UTF-16. */
static bool is_character(int64_t unit, int size, locale_t unicode) {
    bool is_part = size == 1 ? unit >= 0x80 : size == 2 && unit >= 0xD800 && unit <= 0xDFFF;
    return is_part || unit == '\033' || iswprint_l((wint_t)unit, unicode) || iswspace_l((wint_t)unit, unicode);
}

/* Ids keep falling on control codes and unassigned characters, and text has next to none. */
static bool is_text(TokenFile units, locale_t unicode) {
    int64_t count = sample_count(&units), others = 0, fewest = FEWEST_WITH_NO_SPACE;
    while (count && !token_at(&units, count - 1)) /* as a download that broke off can leave them */
        count--;
    for (int64_t index = 0; index < count; index++) {
        int64_t unit = token_at(&units, index);
        others += !is_character(unit, units.size, unicode);
        fewest = unit == ' ' || unit == '\n' ? FEWEST_FOR_WIDE_TEXT : fewest;
    }
    return units.size == 1 ? 100 * others < count : count >= fewest && 1000 * others < count;
}

static bool can_hold(int size, int64_t vocabulary) {
    return size > 2 || vocabulary <= (1 << 8 * size) + MOST_SPECIAL_TOKENS;
}

/* The ids of a model over bytes are characters, however wide they are stored. */
static f8_status refuse_text(Model *model, const char *path, int64_t vocabulary, const TokenFile *file) {
    locale_t unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    if (!unicode)
        return model_fail(model, F8_ERROR_IO, "checking %s needs the locale C.UTF-8; save it as a .npy", path);
    bool reads_bytes = can_hold(1, vocabulary), found = false;
    for (int size = 1; size <= (reads_bytes ? 1 : 4); size *= 2)
        found |= is_text(read_as(file, size, false), unicode) || is_text(read_as(file, size, true), unicode);
    freelocale(unicode);
    if (!found)
        return F8_OK;
    return model_fail(model, F8_ERROR_FORMAT, "%s holds text or JSON, not token ids; %s", path,
                      reads_bytes
                          ? "--token-type u8 trains this model on its bytes"
                          : "text must be UTF-8, with no --token-type, and needs a tokenizer.json in the model's "
                            "folder or --tokenizer. Ids that only look like text can be given as a .npy");
}

/* Two ids side by side make a number past the vocabulary, so a file that has none such holds wider ids. */
static bool is_of_wider_type(const TokenFile *file, int64_t vocabulary) {
    if (file->size == sizeof(int64_t))
        return false;
    TokenFile pairs = read_as(file, 2 * file->size, false);
    uint64_t largest = 0;
    for (int64_t index = 0; index < sample_count(&pairs); index++) {
        uint64_t pair = (uint64_t)token_at(&pairs, index);
        largest = pair > largest ? pair : largest;
    }
    return file->count >= FEWEST_FOR_A_PATTERN && largest && largest < (uint64_t)vocabulary;
}

static f8_status take_as_raw(Model *model, const char *path, const char *type, int64_t vocabulary, TokenFile *file) {
    TRY(refuse_other_formats(model, path, file));
    if (!type || strcmp(type, "u8") != 0 || !can_hold(1, vocabulary))
        TRY(refuse_text(model, path, vocabulary, file));
    if (!type)
        return model_fail(model, F8_ERROR_OPTION,
                          "%s is not a .npy, so state the type of its ids: --token-type u8, u16, u32, i32 or i64",
                          path);
    for (const char *const *known = (const char *const[]){"u8", "u16", "u32", "i32", "i64", NULL}; *known; known++)
        if (!strcmp(type, *known))
            file->size = (int)strtol(type + 1, NULL, 10) / 8;
    if (!file->size)
        return model_fail(model, F8_ERROR_OPTION, "--token-type must be u8, u16, u32, i32 or i64, but it is '%s'",
                          type);
    if (!can_hold(file->size, vocabulary))
        return model_fail(model, F8_ERROR_FORMAT,
                          "--token-type %s cannot hold the ids of a vocabulary of %" PRId64
                          ", so %s has a wider type, or ids that wrapped around; if not, give it as a .npy",
                          type, vocabulary, path);
    file->is_signed = *type == 'i';
    file->count = (int64_t)file->mapped_bytes / file->size;
    if (file->mapped_bytes % (size_t)file->size)
        return model_fail(model, F8_ERROR_FORMAT,
                          "the token file %s is truncated, or not of %s: it has %zu bytes; see --token-type", path,
                          type, file->mapped_bytes);
    if (is_of_wider_type(file, vocabulary))
        return model_fail(model, F8_ERROR_FORMAT,
                          "the token file %s has a wider type than --token-type %s: each pair of ids reads as one",
                          path, type);
    return F8_OK;
}

static f8_status refuse_token(Model *model, const TokenFile *file, int64_t index, int64_t vocabulary) {
    for (int64_t number = 0; number < file->examples.count; number++) {
        Example example = example_at(file, number);
        if (index <= example.start + example.length)
            return model_fail(model, F8_ERROR_DATA,
                              "%s:%" PRIu32 ": the example has the id %" PRId64
                              ", and the model's vocabulary has %" PRId64,
                              example_source(file, example), example.line, token_at(file, index), vocabulary);
    }
    return model_fail(model, F8_ERROR_DATA,
                      "the token file %s has the id %" PRId64 " at position %" PRId64
                      ", and the model's vocabulary has %" PRId64,
                      file->path, token_at(file, index), index, vocabulary);
}

f8_status token_file_open(Model *model, const char *path, const char *raw_type, int64_t vocabulary, TokenFile *file) {
    TRY(map_file(model, path, file));
    TRY(f8_file_guard_add(path, &model->error));
    if (is_example_file(file))
        TRY(example_file_read(model, file));
    else if (starts_with(file, 0, npy_magic, MAGIC_BYTES))
        TRY(read_npy_header(model, path, file));
    else
        TRY(take_as_raw(model, path, raw_type, vocabulary, file));
    for (int64_t index = 0; index < file->count; index++) {
        int64_t token = token_at(file, index);
        if (token < 0 || token >= vocabulary)
            return refuse_token(model, file, index, vocabulary);
        file->hash = hash_in(file->hash, (uint64_t)stored_at(file, index));
        file->examples.learned += token_is_learned(file, index);
        token_file_pass(file, index);
    }
    return F8_OK;
}

int64_t token_file_longest_example(const char *path) {
    Model unreported = {0};
    TokenFile file = {0};
    bool is_sound = map_file(&unreported, path, &file) == F8_OK && is_example_file(&file) &&
                    example_file_read(&unreported, &file) == F8_OK;
    token_file_close(&file);
    return is_sound ? file.examples.longest : 0;
}

bool token_file_is_raw(const TokenFile *file) {
    return file->mapping && file->data == file->mapping;
}

bool token_file_has_changed(const TokenFile *file) {
    struct stat now, then = file->info;
    return file->path && !stat(file->path, &now) && now.st_dev == then.st_dev && now.st_ino == then.st_ino &&
           (now.st_size != then.st_size || memcmp(&now.st_mtim, &then.st_mtim, sizeof now.st_mtim) != 0);
}

void token_file_close(TokenFile *file) {
    if (file->mapping)
        munmap(file->mapping, file->mapped_bytes);
}
