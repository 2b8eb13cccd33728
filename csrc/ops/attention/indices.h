// Checks the values in attention's index tensors on the host, and names the one at fault. It
// refuses what common/attention/faults.h finds on a GPU.
#pragma once

#include "common/attention/faults.h"
#include "ops/attention/inputs.h"

namespace torchkeel {

// The tensors that say where a call's sequences lie.
struct Layout {
  Optional q_starts, k_starts;   // sequences end to end
  Optional ends, items, begins;  // a cache
  Optional table;
  Optional q_used, k_used;
  bool is_cache = false;  // where queries that lie end to end have no `k_starts`
};

class IndexCheck {
 public:
  IndexCheck(const Call& call, const AttentionProblem& problem, const char* k_name,
             const Layout& layout)
      : call_(call), p_(problem), k_name_(k_name), layout_(layout) {}

  void run() {
    if (layout_.q_starts) check_offsets(call_, "cu_seqlens_q", *layout_.q_starts, p_.q_rows);
    if (layout_.k_starts) {
      check_offsets(call_, "cu_seqlens_k", *layout_.k_starts, p_.pages ? INT64_MAX : p_.k_rows);
      if (!p_.pages && !may_have_bad_lengths(p_)) return;
    }
    p_.q_used = fetch(layout_.q_used), p_.k_used = fetch(layout_.k_used);
    p_.q_starts = fetch(layout_.q_starts), p_.k_starts = fetch(layout_.k_starts);
    p_.cache_ends = fetch(layout_.ends), p_.cache_items = fetch(layout_.items);
    p_.cache_begins = fetch(layout_.begins), p_.pages = fetch(layout_.table);
    if (p_.pages && !layout_.table->is_cpu()) p_.pages_row = copies_.back().stride(0);
    for (int i = 0; i < p_.batch; ++i) {
      const Sequence s = p_.sequence(p_.part_of(i));
      if (has_bad_length(p_, p_.part_of(i))) refuse_length(i);
      if (has_bad_bounds(p_, s)) refuse_bounds(i, p_.added(s.q.length));
      const int column = find_bad_page(p_, s, rows_in_use(p_, s));
      KEEL_CHECK(column < 0, call_.op(), ": block_table[", s.k.item, ", ", column, "] is ",
                 p_.page_of(s.k.item, column * p_.page_size), ", but must lie from 0 to ",
                 p_.page_count - 1, ": it picks a page of ", k_name_, ".");
    }
  }

 private:
  Indices fetch(const Optional& tensor) {
    if (!tensor) return {};
    if (tensor->is_cpu()) return as_indices(*tensor);
    copies_.push_back(on_host(call_, *tensor));
    return as_indices(copies_.back());
  }

  void refuse_length(int i) const {
    auto check = [&](const char* name, const Indices& used, int stored, int most,
                     const char* rows) {
      const int64_t length = used ? used[i] : stored;
      KEEL_CHECK(length >= 0 && length <= stored, call_.op(), ": ", name, "[", i, "] is ", length,
                 ", but must lie from 0 to ", stored, ", which is how many ", rows,
                 " that sequence has.");
      KEEL_CHECK(length <= most, call_.op(), ": sequence ", i, " has ", length, " ", rows,
                 ", but mask or bias has only ", most,
                 ". Make them as long as the longest sequence.");
    };
    const Sequence s = p_.stored(p_.part_of(i));
    check("seqused_q", p_.q_used, s.q.length, p_.most_queries, "queries");
    check("seqused_k", p_.k_used, s.k.length, p_.most_keys, "keys");
  }

  void refuse_bounds(int i, int added) const {
    KEEL_CHECK(!p_.k_starts, call_.op(), ": cu_seqlens_k gives sequence ", i, " ",
               p_.k_starts[i + 1] - p_.k_starts[i], " keys, but block_table has room for ",
               p_.k_rows, ". Give it more pages.");
    auto check = [&](const char* name, const Indices& values, int64_t most, const char* why) {
      KEEL_CHECK(!values || (values[i] >= 0 && values[i] <= most), call_.op(), ": ", name, "[", i,
                 "] is ", values[i], ", but must lie from 0 to ", most, ": ", why, ".");
    };
    check("cache_seqlens", p_.cache_ends, p_.k_rows - added,
          "the cache must hold that many tokens and the new ones");
    check("cache_seqlens", p_.cache_ends, p_.most_end - added,
          "rotary_cos needs a row for each new token");
    check("cache_leftpad", p_.cache_begins, p_.cache_ends ? p_.cache_ends[i] + added : p_.k_rows,
          "cache_seqlens counts the padding");
    check("cache_batch_idx", p_.cache_items, p_.k_items - 1, "it picks a row of the cache");
  }

  const Call& call_;
  AttentionProblem p_;
  const char* k_name_;
  const Layout& layout_;
  std::vector<Tensor> copies_;
};

}  // namespace torchkeel
