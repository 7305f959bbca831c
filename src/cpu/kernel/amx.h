// Products on Intel's matrix unit, AMX. Its eight registers each hold a square of 16 x 16 floats or
// pairs: here 0 to 3 are sums, 4 and 5 the left operand, and 6 and 7 the right.
#pragma once

#include "cpu/kernel/operands.h"
#include "cpu/kernel/pack.h"

namespace ioattn::cpu::IOATTN_ISA {

#ifdef IOATTN_AMX

inline constexpr int kSide = 16;

/// The thread may use the registers while one of these lives.
struct MatrixUnit {
  static constexpr bool kPresent = true;

  MatrixUnit() { configure(); }
  ~MatrixUnit() { _tile_release(); }
  MatrixUnit(const MatrixUnit&) = delete;
  MatrixUnit& operator=(const MatrixUnit&) = delete;

  static void configure() {
    alignas(64) static constexpr struct {
      std::uint8_t palette[16] = {1};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    _tile_loadconfig(&kShapes);
  }
};

// GCC's own versions of these two do not say that they touch memory.
template <int kRegister>
inline void load_square(Matrix<float> from) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from.data), "r"(from.stride), "n"(kRegister)
               : "memory");
}

template <int kRegister>
inline void store_square(Matrix<float> to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to.data), "r"(to.stride), "n"(kRegister)
               : "memory");
}

template <int kRegister>
inline void zero_square() {
  asm volatile("tilezero %%tmm%c0" ::"n"(kRegister));
}

/// Room for a square that cannot be read where it lies.
struct alignas(64) Square {
  float values[kSide][kSide];

  Matrix<float> matrix() { return {.data = values[0], .stride = kSide}; }

  /// With zeros beyond `rows` and `columns`.
  IOATTN_OUTLINE Matrix<float> padded(Matrix<float> from, int rows, int columns) {
    const auto lanes = static_cast<__mmask16>(low_bits(min(columns, kSide)));
    for (int i = 0; i < kSide; ++i)
      store(values[i], i < rows ? _mm512_maskz_loadu_ps(lanes, from[i]) : Vec<float>{});
    return matrix();
  }
};

inline Matrix<float> whole_square(Matrix<float> from, int rows, int columns, Square& room) {
  return rows >= kSide && columns >= kSide ? from : room.padded(from, rows, columns);
}

IOATTN_INLINE inline Matrix<float> left_square(const Product<float>& p, int row, int term,
                                               Square& room) {
  auto* corner =
      const_cast<float*>(p.left.data) + row * p.left.row_stride + term * p.left.depth_stride;
  if (p.left.depth_stride == 1)
    return whole_square({corner, p.left.row_stride}, p.rows - row, p.depth - term, room);
  transpose(whole_square({corner, p.left.depth_stride}, p.depth - term, p.rows - row, room), kSide,
            kSide, room.matrix());
  return room.matrix();
}

/// The square of the result that register kSum holds, of the four from `row` and `column` on.
template <int kSum>
class SumSquare {
 public:
  SumSquare(const Product<float>& p, int row, int column)
      : place_(p.result.from(row + kSum / 2 * kSide, column + kSum % 2 * kSide)),
        rows_(column + kSum % 2 * kSide < p.columns ? p.rows - row - kSum / 2 * kSide : 0) {}

  [[nodiscard]] bool exists() const { return rows_ > 0; }

  IOATTN_INLINE void begin(Update update, Square& room) const {
    if (!exists()) return;
    if (update == Update::assign) return zero_square<kSum>();
    load_square<kSum>(whole_square(place_, rows_, kSide, room));
  }

  IOATTN_INLINE void end(Square& room) const {
    if (!exists()) return;
    if (rows_ >= kSide) return store_square<kSum>(place_);
    store_square<kSum>(room.matrix());
    copy(room.matrix(), rows_, kSide, place_);
  }

 private:
  Matrix<float> place_;
  int rows_;
};

/// Up to two by two squares of the result, which stay in the unit over the whole depth.
IOATTN_INLINE inline void multiply_four(const Product<float>& p, int row, int column) {
  const SumSquare<0> first(p, row, column);
  const SumSquare<1> beside(p, row, column);
  const SumSquare<2> below(p, row, column);
  const SumSquare<3> last(p, row, column);
  Square room;
  first.begin(p.update, room);
  beside.begin(p.update, room);
  below.begin(p.update, room);
  last.begin(p.update, room);
  for (int term = 0; term < p.depth; term += kSide) {
    const auto right = [&](int at) IOATTN_INLINE {
      return whole_square(p.right.from(term, at), p.depth - term, kSide, room);
    };
    load_square<4>(left_square(p, row, term, room));
    load_square<6>(right(column));
    _tile_dpbf16ps(0, 4, 6);
    if (beside.exists()) {
      load_square<7>(right(column + kSide));
      _tile_dpbf16ps(1, 4, 7);
    }
    if (below.exists()) {
      load_square<5>(left_square(p, row + kSide, term, room));
      _tile_dpbf16ps(2, 5, 6);
    }
    if (last.exists()) _tile_dpbf16ps(3, 5, 7);
  }
  first.end(room);
  beside.end(room);
  below.end(room);
  last.end(room);
}

/// Multiplies the result's vector at column c by factor(c).
template <class Factor>
inline void scale_result(const Product<float>& p, Factor factor) {
  for (int c = 0; c < p.columns; c += kSide) {
    const Vec<float> by = factor(c);
    for (int i = 0; i < p.rows; ++i) store(p.result[i] + c, load(p.result[i] + c) * by);
  }
}

/// The unit reads and writes the result in place. Vectors scale it in passes of their own, since a
/// load that closely follows the unit's store would wait for it.
inline void multiply_squares(const Product<float> p) {
  if (p.update == Update::rescale_and_add)
    scale_result(p, [&](int c) { return load(p.column_scales + c); });
  for (int row = 0; row < p.rows; row += 2 * kSide) {
    for (int column = 0; column < p.columns; column += 2 * kSide) multiply_four(p, row, column);
  }
  if (p.scale != 1) scale_result(p, [&](int) { return splat(p.scale); });
}

/// Does for the matrix unit what spin_registers does for the vector units.
inline double spin_squares(int rounds) {
  const MatrixUnit unit;
  for (int round = 0; round < rounds / 4; ++round) {
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  return 2.0 * kTerms * kSide * kSide * kSide * rounds;
}

#else

struct MatrixUnit {
  static constexpr bool kPresent = false;

  static void configure() {}
};

#endif

}  // namespace ioattn::cpu::IOATTN_ISA
