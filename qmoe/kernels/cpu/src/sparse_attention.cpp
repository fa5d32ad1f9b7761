// Attention over the keys that were chosen for each query token. All its heads share them, so the
// heads go across the lanes, and a task gathers each block of keys once for several panels.
#include "sequences.h"
#include "softmax.h"

namespace qmoe {
namespace {

using namespace softmax;

constexpr Index kMostPanels = 4;  // with a block of keys, their queries and sums fill L2

class SparseAttention {
 public:
  explicit SparseAttention(const SparseAttentionArgs& args)
      : a_(args),
        sequences_(read_sequences(args.layout)),
        rope_at_(round_up(args.dim, kHeadPadding)),
        width_(rope_at_ + round_up(args.rope_dim, kLanes)),
        value_width_(round_up(args.value_dim, kHeadPadding)),
        values_are_keys_(args.value.data == args.key.data && args.value.dtype == args.key.dtype &&
                         args.value_dim == args.dim) {}

  void run() const {
    Index tokens = a_.layout.query_rows, panels = ceil_div(a_.heads, kPanel);
    std::vector<const Sequence*> owner(tokens);  // none for padding
    for (const Sequence& s : sequences_) std::fill_n(owner.begin() + s.first_query, s.queries, &s);

    Index share = std::clamp<Index>(tokens * panels / thread_count(), 1, kMostPanels);
    Index splits = ceil_div(panels, share);
    parallel(tokens * splits, tokens * a_.heads * a_.entries * width_, [&](Index task) {
      Index token = task / splits, head = task % splits * share * kPanel;
      Index heads = std::min(share * kPanel, a_.heads - head);
      std::vector<Index> rows =
          owner[token] ? key_rows(*owner[token], token) : std::vector<Index>{};
      with_softmax_for(a_.heads, [&](auto kind) {
        attend<typename decltype(kind)::Type>(token, head, heads, rows);
      });
    });
  }

 private:
  // The rows of the chosen keys that the token can see.
  std::vector<Index> key_rows(const Sequence& sequence, Index token) const {
    Index visible = sequence.visible(token - sequence.first_query), size = a_.keys_per_entry;
    Index limit = sequence.keys / size + (sequence.keys % size != 0);
    std::vector<Index> rows;
    rows.reserve(a_.entries);
    bool ended = false;
    for (Index entry : read_indices(a_.indices, token * a_.entries, a_.entries)) {
      if (entry < -1 || entry >= limit || (ended && entry != -1)) throw BadValue{};
      ended = entry == -1;
      for (Index i = 0; !ended && i < std::min(size, visible - entry * size); ++i) {
        rows.push_back(sequence.key_row(entry * size + i));
      }
    }
    return rows;
  }

  // A row of `plain` and then the same row of `rope`, as queries and keys both have them.
  void read_joined(Array plain, Array rope, Index row, float* to) const {
    read(plain, row * a_.dim, a_.dim, to, rope_at_);
    if (a_.rope_dim) read(rope, row * a_.rope_dim, a_.rope_dim, to + rope_at_);
  }

  template <class Kind>
  void attend(Index token, Index head, Index heads, const std::vector<Index>& rows) const {
    thread_local Scratch<float> scratch;
    Index panels = ceil_div(heads, kPanel), total = rows.size();
    Index per_panel = kPanel * (2 * width_ + value_width_);
    float* keys = scratch.get(kKeys * (width_ + value_width_) + panels * per_panel);
    float *values = keys + kKeys * width_, *state = values + kKeys * value_width_;

    Queries queries[kMostPanels];
    std::vector<Kind> softmaxes;
    for (Index p = 0; p < panels; ++p, state += per_panel) {
      Queries& q =
          queries[p] = {state, {}, std::min(kPanel, heads - p * kPanel), width_, value_width_};
      std::fill_n(q.visible, kPanel, total);
      std::fill_n(state, kPanel * width_, 0.0f);
      for (Index r = 0; r < q.count; ++r) {
        read_joined(a_.query, a_.query_rope, token * a_.heads + head + p * kPanel + r,
                    state + r * width_);
      }
      for (Index i = 0; i < q.count * width_; ++i) state[i] *= float(a_.scale);
      softmaxes.emplace_back(q, state + kPanel * width_);
    }

    Index key_bytes = bytes_of(a_.key.dtype, a_.dim);
    for (Index j = 0; j < total; j += kKeys) {
      Index count = std::min(kKeys, total - j);
      for (Index i = 0; i < count; ++i) {
        Index next = rows[std::min(j + i + 2, total - 1)] * key_bytes;
        prefetch_range(a_.key.data, next, next + key_bytes);
        read_joined(a_.key, a_.key_rope, rows[j + i], keys + i * width_);
        if (values_are_keys_) continue;
        read(a_.value, rows[j + i] * a_.value_dim, a_.value_dim, values + i * value_width_,
             value_width_);
      }
      Keys block{Rows::of_floats(keys, width_), Rows::of_floats(values, value_width_), j, count};
      if (values_are_keys_) block.values = block.keys;
      for (Kind& softmax : softmaxes) softmax.attend(block);
    }
    for (Index h = 0; h < heads; ++h) {
      finish(softmaxes[h / kPanel], h % kPanel, token, head + h, total > 0, values);
    }
  }

  template <class Kind>
  void finish(const Kind& softmax, Index r, Index token, Index head, bool any, float* out) const {
    float peak = -kInfinity, total = 0, factor = 0;
    if (any) {
      float sink = a_.sinks.data ? read_one(a_.sinks, head) : -kInfinity;
      peak = std::max(softmax.peak(r), sink);
      float decay = std::exp(softmax.peak(r) - peak);
      total = softmax.total(r) * decay + std::exp(sink - peak);
      factor = decay / total;
    }
    for (Index d = 0; d < value_width_; ++d) out[d] = softmax.sum(r, d) * factor;
    Index at = token * a_.heads + head;
    write(a_.out, at * a_.value_dim, a_.value_dim, out);
    static_cast<float*>(a_.peak.data)[at] = peak;
    static_cast<float*>(a_.total.data)[at] = total;
  }

  const SparseAttentionArgs& a_;
  const std::vector<Sequence> sequences_;
  const Index rope_at_, width_, value_width_;
  const bool values_are_keys_;  // as in absorbed latent attention
};

void sparse_attention(const SparseAttentionArgs& args) { SparseAttention(args).run(); }

}  // namespace

Status qmoe_sparse_attention(const void* args) { return guarded(sparse_attention, args); }

}  // namespace qmoe
