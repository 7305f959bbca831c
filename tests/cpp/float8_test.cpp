// The 8-bit format of a cache.
#include "rules/float8.h"

#include <cmath>
#include <cstdint>

#include "support/cache.h"

namespace ioattn::testing {
namespace {

TEST(CacheFloat8, TheTestsOwnConversionMeetsTheDefinition) {
  for (const auto& [code, value] : {std::pair{0x00, 0.0},
                                    {0x01, 0x1p-9},
                                    {0x07, 0x1.cp-7},
                                    {0x08, 0x1p-6},
                                    {0x38, 1},
                                    {0xb9, -1.125},
                                    {0x78, 256},
                                    {0x7e, 448}}) {
    const auto byte = static_cast<std::byte>(code);
    EXPECT_EQ(decode(DType::float8_e4m3, &byte), value);
    EXPECT_EQ(round_to(DType::float8_e4m3, value), value);
  }
  EXPECT_EQ(round_to(DType::float8_e4m3, 17), 16);
  EXPECT_EQ(round_to(DType::float8_e4m3, 19), 20);
  EXPECT_EQ(round_to(DType::float8_e4m3, -kInfinity), -448);
}

TEST(CacheFloat8, EveryByteIsRead) {
  for (unsigned code = 0; code < 256; ++code) {
    const auto byte = static_cast<std::byte>(code);
    const float value = rules::from_float8(code);
    if (code % 128 == 127) {
      EXPECT_TRUE(std::isnan(value));
    } else {
      EXPECT_EQ(value, decode(DType::float8_e4m3, &byte)) << code;
    }
    EXPECT_EQ(std::signbit(value), code >= 128) << code;
    EXPECT_EQ(rules::to_float8(value), code);
  }
}

TEST(CacheFloat8, EveryFloatIsRounded) {
  // A float's low half can only break a tie, so three of those stand for all.
  for (std::uint32_t high = 0; high < 0x10000; ++high) {
    for (const std::uint32_t low : {0, 1, 0xffff}) {
      const auto x = __builtin_bit_cast(float, high << 16 | low);
      std::byte expected{};
      encode(DType::float8_e4m3, x, &expected);
      const int actual = rules::to_float8(x);
      ASSERT_EQ(std::isnan(x) ? actual & 0x7f : actual, static_cast<int>(expected)) << x;
    }
  }
}

}  // namespace
}  // namespace ioattn::testing
