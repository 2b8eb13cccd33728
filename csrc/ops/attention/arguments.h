// From the arguments of the attention ops to an AttentionProblem, with the checks of their shapes.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/attention/families.h"
#include "ops/attention/indices.h"

namespace torchkeel {

// The arguments that change a score, or hide it.
struct ScoreArguments {
  Optional slopes, seed;
  double dropout = 0;
  std::optional<double> scale;
  double softcap;
  int64_t left, right;    // negative for no limit
  bool top_left = false;  // whether query i stands at key i, as in torch
};

// The shape of a tensor of three or four dimensions, with another head size.
class Shape {
 public:
  Shape(const Tensor& model, int64_t width) : rank_(model.dim()) {
    std::copy_n(model.sizes().begin(), rank_, sizes_);
    sizes_[rank_ - 1] = width;
  }

  operator keel::Sizes() const { return {sizes_, rank_}; }

 private:
  int64_t sizes_[4];
  size_t rank_;
};

class AttentionArguments {
 public:
  // The names are the user's for the keys and values.
  AttentionArguments(const Call& call, const Tensor& q, const char* k_name, const Tensor& k,
                     const char* v_name, const Tensor& v, const Layout& layout)
      : call_(call), q_(q), k_(k), k_name_(k_name), layout_(layout) {
    const bool varlen = layout.q_starts.has_value(), paged = layout.table.has_value();
    call.check_rank("q", q, varlen ? 3 : 4,
                    varlen ? "[tokens, heads, head size]" : "[batch, length, heads, head size]");
    const bool packed = varlen && !paged && !layout.is_cache;
    call.check_rank(k_name, k, packed ? 3 : 4,
                    paged    ? "[pages, page size, KV heads, head size]"
                    : packed ? "[tokens, KV heads, head size]"
                             : "[batch, length, KV heads, head size]");
    p.dtype = dtype_of(call, "q", q);
    p.bytes = byte_type_of(k);
    p.has_bytes() ? call.check_device(k_name, k) : call.check_alike(k_name, k);
    check_like(v_name, v, k_name, k, v.dim() > 0 ? v.size(v.dim() - 1) : 0);
    p.head_size = extent(q, "q", -1), p.heads = extent(q, "q", -2), p.q_rows = extent(q, "q", -3);
    p.value_size = extent(v, v_name, -1);
    p.kv_heads = extent(k, k_name, -2), p.k_rows = extent(k, k_name, -3);
    p.batch = extent(q, "q", -4), p.k_items = extent(k, k_name, -4);
    p.most_queries = p.most_keys = kMostRows;
    KEEL_CHECK(extent(k, k_name, -1) == p.head_size, call.op(), ": q ", describe(q.sizes()),
               " and ", k_name, " ", describe(k.sizes()), " must have the same head size.");
    for (const int size : {p.head_size, p.value_size}) {
      KEEL_CHECK(size >= 1 && size <= kMostHeadSize, keel::kUnsupported, call.op(),
                 ": the head size is ", size, ", but must be from 1 to ", kMostHeadSize, ".");
    }
    KEEL_CHECK(
        p.kv_heads > 0 && p.heads > 0 && p.heads % p.kv_heads == 0, call.op(), ": q has ", p.heads,
        " heads and ", k_name, " has ", p.kv_heads,
        ", but the first must be a multiple of the second. Heads are the last dimension but one.");
  }

  AttentionProblem p{};

  bool is_packed() const { return layout_.q_starts.has_value(); }

  // Checks that `tensor` has the device, dtype and shape of `model`, but for its head size.
  void check_like(const char* name, const Tensor& tensor, const char* model_name,
                  const Tensor& model, int64_t width) const {
    call_.check_device(name, tensor);
    if (tensor.scalar_type() != model.scalar_type()) {
      if (model.scalar_type() == q_.scalar_type()) call_.check_alike(name, tensor);
      Call(call_.op(), model_name, model).check_alike(name, tensor);
    }
    const Shape shape(model, width);
    KEEL_CHECK(tensor.sizes().equals(shape), call_.op(), ": ", name, " ", describe(tensor.sizes()),
               " must have the shape of ", model_name, " ", describe(model.sizes()),
               ", with a head size of ", width, ".");
  }

  // A dense batch, or sequences end to end.
  void set_sequences() {
    KEEL_CHECK(
        layout_.q_starts ? layout_.k_starts.has_value() : !layout_.k_starts && !layout_.table,
        call_.op(), ": cu_seqlens_q and cu_seqlens_k go together, and block_table needs both.");
    if (layout_.q_starts) set_starts(*layout_.q_starts, *layout_.k_starts);
    KEEL_CHECK(p.q_starts || p.k_items == p.batch, call_.op(), ": q ", describe(q_.sizes()),
               " and ", k_name_, " ", describe(k_.sizes()), " must have the same batch size.");
    KEEL_CHECK(!layout_.table || !(layout_.q_used || layout_.k_used), keel::kUnsupported,
               call_.op(),
               ": block_table takes no seqused_q or seqused_k. Give the lengths in cu_seqlens_k.");
    p.q_used = per_sequence("seqused_q", layout_.q_used);
    p.k_used = per_sequence("seqused_k", layout_.k_used);
  }

  // For a call with no gradient. A dense batch with unused keys is a cache, which more kernels
  // take.
  void treat_as_cache() {
    if (p.q_starts || !p.k_used) return;
    p.cache_ends = std::exchange(p.k_used, {}), p.most_end = p.k_rows;
  }

  // `p.appended` must be set.
  void set_cache() {
    if (layout_.q_starts) set_query_starts(*layout_.q_starts);
    if (layout_.table) set_pages(*layout_.table);
    p.cache_ends = per_sequence("cache_seqlens", layout_.ends);
    p.cache_items = per_sequence("cache_batch_idx", layout_.items);
    p.cache_begins = per_sequence("cache_leftpad", layout_.begins);
    if (!layout_.items || p.k_items == 0) check_items(layout_.table ? "block_table" : k_name_);
    KEEL_CHECK(p.q_starts || p.appended <= p.k_rows, call_.op(), ": k has ", p.appended,
               " tokens, but the cache has room for ", p.k_rows, ". Use a larger cache.");
    p.most_end = p.k_rows;
  }

  void check_indices() const {
    const bool has_any = p.q_starts || p.pages || p.cache_ends || p.cache_items || p.cache_begins ||
                         p.q_used || p.k_used;
    if (has_any && checks_values(call_)) IndexCheck(call_, p, k_name_, layout_).run();
  }

  // `p.batch` must be set.
  void set_scoring(const ScoreArguments& options) {
    const double scale = options.scale ? *options.scale : 1 / std::sqrt(double(p.head_size));
    p.scores.scale = scale, p.scores.softcap = options.softcap;
    const double in_base_2 = p.dtype == DType::kFp64 ? scale * kLog2E : float(scale * kLog2E);
    KEEL_CHECK(std::isfinite(in_base_2), call_.op(), ": softmax_scale is ", scale,
               ", but must be finite in ", describe(lse_type()),
               ". None gives 1 / sqrt(head size).");
    KEEL_CHECK(std::isfinite(options.softcap), call_.op(), ": softcap is ", options.softcap,
               ", but must be finite. 0 turns it off.");
    p.left = options.left < 0 ? kMostRows : lesser(options.left, kMostRows);
    p.right = options.right < 0 ? kMostRows : lesser(options.right, kMostRows);
    if (options.top_left) {
      KEEL_CHECK(!p.q_starts && !p.q_used && !p.k_used && options.left < 0, call_.op(),
                 ": top_left takes a dense batch, and no window on the left.");
      p.right = lesser(p.right + int64_t{p.q_rows} - p.k_rows, kMostRows);
    }
    if (options.slopes) set_slopes(*options.slopes);
    set_dropout(options.dropout, options.seed);
  }

  ScalarType lse_type() const {
    return p.dtype == DType::kFp64 ? ScalarType::Double : ScalarType::Float;
  }

  std::vector<int64_t> lse_sizes() const {
    if (p.q_starts) return {p.heads, p.q_rows};
    return {p.batch, p.heads, p.q_rows};
  }

  // Of the RowSoftmax that forward keeps for backward.
  std::vector<int64_t> softmax_sizes() const {
    std::vector<int64_t> sizes = lse_sizes();
    sizes.push_back(2);
    return sizes;
  }

 private:
  void set_pages(const Tensor& table) {
    check_index_tensor(call_, "block_table", table, 2, "[batch, pages of a sequence]");
    p.page_size = greater(p.k_rows, 1), p.page_count = p.k_items;
    const bool is_empty = p.k_rows == 0 || p.page_count == 0;
    p.k_rows = is_empty ? 0 : lesser(table.size(1) * p.page_size, kMostRows);
    p.k_items = extent(table, "block_table", -2);
    p.pages = as_indices(table), p.pages_row = table.stride(0);
  }

  void set_query_starts(const Tensor& starts) {
    check_index_tensor(call_, "cu_seqlens_q", starts, 1, "[batch + 1]");
    KEEL_CHECK(starts.size(0) > 0, call_.op(),
               ": cu_seqlens_q is empty, but must have batch + 1 elements.");
    p.batch = extent(starts, "cu_seqlens_q", -1) - 1, p.q_starts = as_indices(starts);
  }

  void set_starts(const Tensor& q_starts, const Tensor& k_starts) {
    set_query_starts(q_starts);
    check_index_tensor(call_, "cu_seqlens_k", k_starts, 1, "[batch + 1]");
    KEEL_CHECK(q_starts.size(0) == k_starts.size(0), call_.op(),
               ": cu_seqlens_q and cu_seqlens_k must both have batch + 1 elements, found ",
               q_starts.size(0), " and ", k_starts.size(0), ".");
    p.k_starts = as_indices(k_starts);
    if (!layout_.table) return;
    set_pages(*layout_.table);
    check_items("block_table");
  }

  void set_dropout(double dropout, const Optional& seed) {
    KEEL_CHECK(dropout >= 0 && dropout < 1, call_.op(), ": dropout_p is ", dropout,
               ", but must be at least 0 and below 1.");
    if (dropout == 0) return;
    KEEL_CHECK(seed && seed->scalar_type() == ScalarType::Long && seed->numel() == 1, call_.op(),
               ": with dropout, seed must be a tensor of one int64.");
    call_.check_device("seed", *seed);
    p.scores.dropout = dropout, p.scores.seed = static_cast<const int64_t*>(input_data(*seed));
  }

  void set_slopes(const Tensor& slopes) {
    call_.check_device("alibi_slopes", slopes);
    const bool batched = slopes.dim() == 2 && slopes.size(0) == p.batch;
    KEEL_CHECK(slopes.scalar_type() == ScalarType::Float && (batched || slopes.dim() == 1) &&
                   slopes.size(batched) == p.heads,
               call_.op(), ": alibi_slopes must be float32 of shape [", p.heads, "] or [", p.batch,
               ", ", p.heads, "], found ", describe(slopes.scalar_type()), " ",
               describe(slopes.sizes()), ".");
    p.scores.slopes = static_cast<const float*>(input_data(slopes));
    p.scores.slopes_item = batched ? slopes.stride(0) : 0;
    p.scores.slopes_head = slopes.stride(batched);
  }

  // The size of a dimension, counted from the last; 1 if the tensor has none such.
  int extent(const Tensor& tensor, const char* name, int64_t from_end) const {
    const int64_t size = tensor.dim() < -from_end ? 1 : tensor.size(tensor.dim() + from_end);
    KEEL_CHECK(size <= kMostRows, keel::kUnsupported, call_.op(), ": ", name, " has shape ",
               describe(tensor.sizes()), ", but no dimension may pass ", kMostRows,
               ". Split the call.");
    return size;
  }

  Indices per_sequence(const char* name, const Optional& tensor) const {
    if (!tensor) return {};
    check_index_tensor(call_, name, *tensor, 1, "[batch]");
    KEEL_CHECK(tensor->size(0) == p.batch, call_.op(), ": ", name, " has ", tensor->size(0),
               " elements, but must have one for each of the ", p.batch, " sequences.");
    return as_indices(*tensor);
  }

  void check_items(const char* name) const {
    KEEL_CHECK(p.k_items >= p.batch, call_.op(), ": ", name, " has ", p.k_items,
               " rows in its first dimension, but must have one for each of the ", p.batch,
               " sequences.");
  }

  const Call& call_;
  const Tensor& q_;
  const Tensor& k_;
  const char* k_name_;
  const Layout& layout_;
};

}  // namespace torchkeel
