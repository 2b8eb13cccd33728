// What a caller may give for each pair of a query and a key: a mask, and a bias.
#pragma once

#include "common/attention/sequence.h"

namespace torchkeel {

// A tensor that broadcasts to [batch, heads, queries, keys], whose last two count from the start of
// a sequence. Strides count bytes. Absent where `data` is null.
struct Pairs {
  const char* data;
  int64_t item, head, query, key;

  TK_INLINE explicit operator bool() const { return data != nullptr; }

  TK_INLINE const char* at(int i, int h, int q, int k) const {
    return data + i * item + h * head + q * query + k * key;
  }
};

// How much of a rectangle of pairs a mask lets through. kSome may also stand for either other.
enum class Cover { kNone, kAll, kSome };

// A bool for each pair. Or else a block mask, which has an int32 for each square of kBlock: the
// number of its pattern. A pattern has a bit for each pair, query by query, and the first two are
// those of Cover.
struct Mask {
  static constexpr int kBlock = 128, kWords = kBlock / 32;

  Pairs entries;
  const uint32_t* patterns;
  int pattern_count;

  TK_INLINE explicit operator bool() const { return bool(entries); }

  TK_INLINE bool sees(int item, int head, int query, int key) const {
    if (patterns == nullptr) return !entries || *entries.at(item, head, query, key) != 0;
    return word_around(item, head, query, key) >> key % 32 & 1;
  }

  // A bit for each of 1 to 32 keys from `key` on.
  TK_INLINE uint32_t bits(int item, int head, int query, int key, int count) const {
    uint64_t found = 0;
    if (patterns != nullptr) {
      const uint64_t upper = word_around(item, head, query, key + count - 1);
      found = (upper << 32 | word_around(item, head, query, key)) >> key % 32;
    } else {
      const char* from = entries.at(item, head, query, key);
      int i = 0;
      for (; entries.key == 1 && i + 8 <= count; i += 8) found |= eight_bits(from + i) << i;
      for (; i < count; ++i) found |= uint64_t{from[i * entries.key] != 0} << i;
    }
    return found & ~0u >> (32 - count);
  }

  // Looks only at the numbers of a block mask's patterns. No range may be empty.
  TK_INLINE Cover cover(int item, Range heads, Range queries, Range keys) const {
    if (patterns == nullptr) return *this ? Cover::kSome : Cover::kAll;
    const int first = pattern(item, heads.begin, queries.begin / kBlock, keys.begin / kBlock);
    if (first >= int(Cover::kSome)) return Cover::kSome;
    for (int head = heads.begin; head < (entries.head ? heads.end : heads.begin + 1); ++head) {
      for (int row = queries.begin / kBlock; row * kBlock < queries.end; ++row) {
        for (int col = keys.begin / kBlock; col * kBlock < keys.end; ++col) {
          if (pattern(item, head, row, col) != first) return Cover::kSome;
        }
      }
    }
    return Cover(first);
  }

  // Of the square of a block mask that a pair lies in.
  TK_INLINE Cover cover_around(int item, int head, unsigned query, unsigned key) const {
    return Cover(lesser(pattern(item, head, query / kBlock, key / kBlock), int(Cover::kSome)));
  }

  // In a block mask, the word that has a pair's bit. Those of the square's later keys follow it.
  TK_INLINE const uint32_t& word_around(int item, int head, unsigned query, unsigned key) const {
    const int64_t number = pattern(item, head, query / kBlock, key / kBlock);
    return patterns[(number * kBlock + query % kBlock) * kWords + key % kBlock / 32];
  }

 private:
  TK_INLINE int pattern(int item, int head, int row, int col) const {
    const int listed = *reinterpret_cast<const int32_t*>(entries.at(item, head, row, col));
    return clamped(listed, 0, pattern_count - 1);
  }

  // Whether each of eight bytes is other than 0. The product gathers their top bits.
  TK_INLINE static uint64_t eight_bits(const char* from) {
    constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
    uint64_t bytes;
    __builtin_memcpy(&bytes, from, 8);
    return ((((bytes & kLow) + kLow) | bytes) & ~kLow) * 0x0002040810204081 >> 56;
  }
};

}  // namespace torchkeel
