// The twins of the cvt instructions, against the toolkit's own conversions for the host.
#include <cmath>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "tests/simulator/formats.hpp"
#include "tests/simulator/kernel/intrinsics.hpp"
#include "tests/simulator/tests/support.hpp"

namespace {

uint32_t bits_of(float value) {
    return __builtin_bit_cast(uint32_t, value);
}

bool same(float a, float b) {
    return bits_of(a) == bits_of(b) || (std::isnan(a) && std::isnan(b));
}

float from_half(unsigned short bits) {
    return __half2float(__half_raw{bits});
}

} // namespace

// Every code of these formats, and every midpoint of two, is a float whose low 12 bits are zero.
Test(formats, encode_as_the_toolkit_does_at_every_code_and_boundary) {
    for (uint32_t high = 0; high < 1U << 20; high++)
        for (uint32_t bits : {(high << 12) - 1, high << 12, (high << 12) + 1}) {
            float2 pair = {__builtin_bit_cast(float, bits), 1.5F};
            bool equal =
                sim::to_e4m3x2(pair.x, pair.y) == __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3) &&
                sim::to_e5m2x2(pair.x, pair.y) == __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E5M2) &&
                sim::to_bf16x2(pair.x, pair.y) == (0x3FC00000U | __nv_bfloat16_raw(__float2bfloat16(pair.x)).x) &&
                sim::to_f16x2(pair.x, pair.y) == (0x3E000000U | __half_raw(__float2half(pair.x)).x);
            if (!equal)
                cr_assert_fail("the float %#x", bits);
        }
}

Test(formats, decode_every_code_as_the_toolkit_does) {
    for (unsigned code = 0; code < 256; code++) {
        cr_assert(same(sim::E4M3::decode(code), from_half(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3).x)));
        cr_assert(same(sim::E5M2::decode(code), from_half(__nv_cvt_fp8_to_halfraw(code, __NV_E5M2).x)));
    }
    for (unsigned code = 0; code < 65536; code++) {
        cr_assert(same(sim::from_f16(code), from_half(code)));
        cr_assert(same(sim::BF16::decode(code), __bfloat162float(__nv_bfloat16_raw{uint16_t(code)})));
    }
}
