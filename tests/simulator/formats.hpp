// Floating-point formats narrower than FP32, converted as the GPU's cvt instructions convert them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace sim {

template <int ExponentBits, int FractionBits, uint32_t Largest, bool HasInfinity, bool Saturates> struct Format {
    static constexpr int BITS = 1 + ExponentBits + FractionBits;

    // Rounds to nearest even.
    static uint32_t encode(float value) {
        uint32_t bits = __builtin_bit_cast(uint32_t, value), magnitude = bits & 0x7FFFFFFF;
        if (magnitude > 0x7F800000)
            return SIGN - 1;
        int exponent = std::max(int(magnitude >> 23), 1);
        uint32_t significand = magnitude - ((exponent - 1) << 23);
        int binades = exponent - 127 + BIAS - 1; // above the lowest normal one; negative for a subnormal
        int dropped = std::min(23 - FractionBits - std::min(binades, 0), 25);
        uint32_t rounded = (significand + (1U << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
        uint32_t code = (std::max(binades, 0) << FractionBits) + rounded;
        return std::min(code, Saturates ? Largest : Largest + 1) | (bits >> 31 ? SIGN : 0);
    }

    static float decode(uint32_t code) {
        uint32_t magnitude = code & (SIGN - 1), bits = 0;
        if (magnitude > Largest + HasInfinity)
            return __builtin_bit_cast(float, 0x7FFFFFFF);
        if (magnitude > Largest)
            bits = 0x7F800000;
        else if (magnitude >> FractionBits || BIAS == 127)
            bits = (magnitude << (23 - FractionBits)) + ((127 - BIAS) << 23);
        else
            bits = __builtin_bit_cast(uint32_t, float(magnitude) * __builtin_ldexpf(1, 1 - BIAS - FractionBits));
        return __builtin_bit_cast(float, bits | (code & SIGN ? 0x80000000 : 0));
    }

  private:
    static constexpr int BIAS = (1 << (ExponentBits - 1)) - 1;
    static constexpr uint32_t SIGN = 1U << (ExponentBits + FractionBits);
};

using E4M3 = Format<4, 3, 0x7E, false, true>;
using E5M2 = Format<5, 2, 0x7B, true, true>;
using F16 = Format<5, 10, 0x7BFF, true, false>;
using BF16 = Format<8, 7, 0x7F7F, true, false>;

// Decodes FP8 from a table, which is several times as fast.
template <class Fp8> float decode_byte(uint8_t code) {
    static const std::array<float, 256> table = [] {
        std::array<float, 256> values = {};
        for (uint32_t i = 0; i < values.size(); i++)
            values[i] = Fp8::decode(i);
        return values;
    }();
    return table[code];
}

} // namespace sim
