// What the source of a user's function is printed against. A kernel's stub specialises ScoreMod or
// MaskMod, whose definitions here show their members; launch/device_function.cpp prints them.
//
// A function has a part for each Axis, which gives the values that change only along it, and a core
// that takes those values for one score.
#pragma once

#include "cuda/common/numbers.cuh"
#include "rules/intervals.h"

namespace ioattn::cuda {

namespace ops = rules::ops;

/// Holds a function's inputs but for the score. `Position` is an integer, or an interval of them.
template <class Position>
struct Inputs {
  const u64* arguments;
  i64 batch;
  i64 head;
  Position query;
  Position key;
  float distance;  ///< Only score_mod's core has this, which is query - key.

  [[nodiscard]] IOATTN_DEVICE i64 integer(int slot) const {
    return static_cast<i64>(arguments[slot]);
  }
  [[nodiscard]] IOATTN_DEVICE float real(int slot) const {
    return *reinterpret_cast<const float*>(arguments + slot);
  }

  /// Reads an element of the tensor whose address is in `slot`.
  template <class Stored>
  [[nodiscard]] IOATTN_DEVICE Stored load(int slot, i64 offset) const {
    const auto* tensor = __builtin_bit_cast(const Stored*, integer(slot));
    __builtin_assume(__isGlobal(tensor));
    return tensor[offset];
  }
};

using Point = Inputs<i64>;
using Box = Inputs<ops::Interval<i64>>;

/// `query` and `key` count from the start of the sequence.
IOATTN_DEVICE Point point_at(const u64* arguments, const rules::Positions& positions,
                             const rules::Sequence& sequence, int head, i64 query, i64 key) {
  return {arguments, sequence.number, head, first_position(positions, sequence) + query, key};
}

template <class T, int kCount>
struct Slots {
  T at[kCount > 0 ? kCount : 1];
};

/// Holds the values of one part of a function. Those that take a gradient come first among the
/// reals.
template <int kIntegers, int kReals, int kFlags, class Integer = i64, class Real = float,
          class Flag = int>
struct Values {
  Slots<Integer, kIntegers> integers;
  Slots<Real, kReals> reals;
  Slots<Flag, kFlags> flags;

  static constexpr bool kEmpty = kIntegers + kReals + kFlags == 0;
  /// In memory the values lie side by side. NVRTC 13.0 gives a struct with [[no_unique_address]]
  /// members a longer stride than its size, so the struct itself never goes there.
  static constexpr int kBytes =
      round_up<int>(kIntegers * sizeof(Integer) + kReals * sizeof(Real) + kFlags * sizeof(Flag),
                    kIntegers > 0 ? 8 : 4);

  static IOATTN_DEVICE Values load(const void* table, i64 index) {
    Values values = {};
    values.for_each_in(
        static_cast<const char*>(table) + index * kBytes,
        []<class T>(T& x, const char* from) { x = *reinterpret_cast<const T*>(from); });
    return values;
  }

  IOATTN_DEVICE void store(void* table, i64 index) {
    for_each_in(static_cast<char*>(table) + index * kBytes,
                []<class T>(T& x, char* to) { *reinterpret_cast<T*>(to) = x; });
  }

  /// Returns change(value, the same value of each of the others), for every value.
  template <class Change, class... Others>
  [[nodiscard]] IOATTN_DEVICE auto map(Change change, const Others&... others) const {
    const auto changed = [&](auto x) { return change(x, ((void)sizeof(Others), x)...); };
    Values<kIntegers, kReals, kFlags, decltype(changed(Integer{})), decltype(changed(Real{})),
           decltype(changed(Flag{}))>
        result = {};
    IOATTN_UNROLL for (int i = 0; i < kIntegers; ++i)
      result.integers.at[i] = change(integers.at[i], others.integers.at[i]...);
    IOATTN_UNROLL for (int i = 0; i < kReals; ++i)
      result.reals.at[i] = change(reals.at[i], others.reals.at[i]...);
    IOATTN_UNROLL for (int i = 0; i < kFlags; ++i)
      result.flags.at[i] = change(flags.at[i], others.flags.at[i]...);
    return result;
  }

  /// Returns the values that lane `from` % 32 has.
  [[nodiscard]] IOATTN_DEVICE Values of_lane(int from) const {
    return map([&](auto x) { return ptx::shuffle(x, from); });
  }

 private:
  template <class Byte, class Visit>
  IOATTN_DEVICE void for_each_in(Byte* entry, Visit visit) {
    IOATTN_UNROLL for (int i = 0; i < kIntegers; ++i, entry += sizeof(Integer))
      visit(integers.at[i], entry);
    IOATTN_UNROLL for (int i = 0; i < kReals; ++i, entry += sizeof(Real))
      visit(reals.at[i], entry);
    IOATTN_UNROLL for (int i = 0; i < kFlags; ++i, entry += sizeof(Flag))
      visit(flags.at[i], entry);
  }
};

template <class Operation, class... Floats>
IOATTN_DEVICE float approximate(Operation /*tag*/, Floats... x) {
  return Operation::apply(x...);
}
IOATTN_DEVICE float approximate(ops::Tanh /*tag*/, float x) { return ptx::tanh(x); }
IOATTN_DEVICE float approximate(ops::Divide /*tag*/, float a, float b) { return __fdividef(a, b); }
IOATTN_DEVICE float approximate(ops::Exp /*tag*/, float x) { return __expf(x); }
IOATTN_DEVICE float approximate(ops::Log /*tag*/, float x) { return __logf(x); }
IOATTN_DEVICE float approximate(ops::Sigmoid /*tag*/, float x) {
  return ptx::reciprocal(ops::Add::apply(1.0F, __expf(-x)));
}

/// With 16-bit inputs, what depends on the score takes the hardware's approximations, as the
/// built-in softcap does. What depends only on positions and tensors never does, as it may pick an
/// index.
template <bool kApproximate, class Operation, class... Floats>
IOATTN_DEVICE float apply_to_score(Operation operation, Floats... x) {
  return kApproximate ? approximate(operation, x...) : Operation::apply(x...);
}

struct EmptyPart {
  using Type = Values<0, 0, 0>;
  static constexpr int kLearned = 0;

  static IOATTN_DEVICE Type at(const Point& /*p*/) { return {}; }

  /// Takes the learned values' gradients on to the tensors, by scatter(tensor, element, term).
  static IOATTN_DEVICE void pass_back(const Point& /*p*/, const float* /*seeds*/,
                                      auto /*scatter*/) {}
};

template <bool kGiven>
struct ScoreMod {
  using Query = EmptyPart;
  using Key = EmptyPart;
  using Distance = EmptyPart;
  /// These say that the function is too long to repeat for each of a thread's scores: with its
  /// parts, and in the kernel for the captured tensors' gradients.
  static constexpr bool kCostlyWithParts = false;
  static constexpr bool kCostlyGradient = false;

  /// Computes what is the same for all of a head's scores, and returns the core.
  template <bool kApproximate>
  static IOATTN_DEVICE auto value(const Point& /*p*/) {
    return [](const Point& /*p*/, const auto&, const auto&, const auto&, float x) { return x; };
  }

  /// Does the same for the derivative with respect to the score.
  template <bool kApproximate>
  static IOATTN_DEVICE auto slope(const Point& /*p*/) {
    return [](const Point& /*p*/, const auto&, const auto&, const auto&, float) { return 1.0F; };
  }

  /// Does the same for the second derivative.
  template <bool kApproximate>
  static IOATTN_DEVICE auto curvature(const Point& /*p*/) {
    return [](const Point& /*p*/, const auto&, const auto&, const auto&, float) { return 0.0F; };
  }

  /// Takes the result's gradient back to what is learned: to the parts' values by add(axis, value,
  /// term), and to tensors by scatter().
  template <bool kApproximate>
  static IOATTN_DEVICE void pass_back(const Point& /*p*/, const auto&, const auto&, const auto&,
                                      float /*x*/, const float* /*seeds*/, auto /*add*/,
                                      auto /*scatter*/) {}
};

template <bool kGiven>
struct MaskMod {
  using Query = EmptyPart;
  using Key = EmptyPart;
  using Distance = EmptyPart;
  /// bounds() takes the least and the largest of these two parts' values.
  using BoundedQuery = EmptyPart;
  using BoundedKey = EmptyPart;
  static constexpr bool kByHead = false;
  /// If no integer of the parts is larger than this, the core is exact with floats for integers.
  static constexpr i64 kLargestAsFloat = 0;

  template <class Integer>
  static IOATTN_DEVICE bool value(const Point& /*p*/, const auto&, const auto&, const auto&) {
    return true;
  }

  static IOATTN_DEVICE ops::Truth bounds(const Box& /*p*/, const auto&, const auto&) {
    return {1, 1};
  }
};

template <class Function>
IOATTN_DEVICE bool function_shows(const Point& p) {
  return Function::template value<i64>(p, Function::Query::at(p), Function::Key::at(p),
                                       Function::Distance::at(p));
}

/// Calls visit(a value of the part's type, its axis) for each of a function's parts.
template <class Function, class Visit>
IOATTN_DEVICE void for_each_part(Visit visit) {
  visit(typename Function::Query{}, kQueryAxis);
  visit(typename Function::Key{}, kKeyAxis);
  visit(typename Function::Distance{}, kDistanceAxis);
}

}  // namespace ioattn::cuda
