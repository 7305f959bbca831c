#include "support/recall.h"

#include <map>
#include <mutex>
#include <sstream>
#include <string_view>

namespace ioattn::testing {
namespace {

/// Spells out everything that a reference reads, with a hash in the place of a list's elements.
class Key {
 public:
  explicit Key(const Inputs& in) {
    const Options& options = in.options;
    text_ << std::hexfloat << to_string(in.dtype);
    add(options.scale, options.causal, options.window.left, options.window.right, options.softcap,
        options.dropout_p, options.anchor.position(), options.anchor == Anchor::length());
    add(in.q, in.k, in.v, in.dout, in.dlse, in.blocks, in.mask, in.bias, in.slopes, in.sinks);
    add(in.dropout_seed, in.kv_lengths, in.cu_seqlens_q, in.cu_seqlens_k);
    add(in.wants_gradients, in.wants_dbias, in.wants_dsinks);
  }

  [[nodiscard]] std::string text() const { return text_.str(); }

 private:
  template <class... Parts>
  void add(const Parts&... parts) {
    ((text_ << ' ', add_one(parts)), ...);
  }

  template <class Number>
  void add_one(const Number& number) {
    text_ << number;
  }

  template <class Value>
  void add_one(const std::optional<Value>& value) {
    value ? add_one(*value) : add_one('-');
  }

  template <class Element>
  void add_one(const std::vector<Element>& list) {
    const std::string_view bytes(reinterpret_cast<const char*>(list.data()),
                                 list.size() * sizeof(Element));
    text_ << std::hash<std::string_view>{}(bytes);
  }

  void add_one(const Array& x) { add(x.shape[0], x.shape[1], x.shape[2], x.shape[3], x.values); }
  void add_one(const Operand& x) { add(x.values, to_string(x.dtype)); }
  void add_one(const Blocks& x) { add(x.visible, x.query_block, x.key_block); }

  std::ostringstream text_;
};

}  // namespace

Results recall(const std::string& name, const Inputs& inputs,
               const std::function<Results()>& compute) {
  constexpr std::size_t kMostValues = 1 << 25;
  static std::mutex mutex;
  static std::map<std::string, Results> kept;
  static std::size_t values = 0;

  const std::string key = name + Key(inputs).text();
  const std::scoped_lock lock(mutex);
  if (const auto found = kept.find(key); found != kept.end()) return found->second;
  if (values > kMostValues) {
    kept.clear();
    values = 0;
  }
  const Results& results = kept[key] = compute();
  for (const Array* array : {&results.out, &results.dq, &results.dk, &results.dv, &results.dbias})
    values += array->values.size();
  return results;
}

}  // namespace ioattn::testing
