// Loads, stores and atomics. One that leaves its memory is an error.
#include <algorithm>

#include "wave.h"

namespace emulator {
namespace {

// Ends by their beginnings. Ranges may overlap.
thread_local std::multimap<u64, u64> allowed;
thread_local u64 recent_begin = 0, recent_end = 0;

char* within(char* memory, u64 size, u64 offset, u64 bytes, const char* name) {
  if (offset > size || bytes > size - offset)
    throw std::runtime_error(std::string("outside ") + name);
  return memory + offset;
}

char* shared_memory(Wave& w, u32 offset, int bytes) {
  return within(w.shared->data(), w.shared->size(), offset, bytes, "shared memory");
}

char* private_memory(Wave& w, int lane, u32 offset, int bytes) {
  const u64 size = w.scratch.size() / kLanes;
  return within(w.scratch.data() + lane * size, size, offset, bytes, "private memory");
}

template <class F>
void each_active(const Wave& w, F f) {
  for (u64 left = w.exec(); left != 0; left &= left - 1) f(std::countr_zero(left));
}

// Moves kBytes between memory and one lane's registers. A part of a register starts at kShift.
template <bool kStores, int kBytes, int kShift = 0>
void move(Wave& w, int index, int lane, char* memory) {
  for (int word = 0; word < (kBytes + 3) / 4; ++word) {
    u32 bits = kStores ? w.v[index + word][lane] >> kShift : 0;
    if (kStores) {
      std::memcpy(memory + 4 * word, &bits, std::min(kBytes, 4));
    } else {
      std::memcpy(&bits, memory + 4 * word, std::min(kBytes, 4));
      w.v[index + word][lane] = bits;
    }
  }
}

// Calls `f(lane, memory)` for a flat, global or scratch instruction whose address is `operand`.
template <class F>
void each_address(Wave& w, const Instruction& i, int operand, int bytes, F f) {
  const bool is_flat = i.text[0] == 'f', is_scratch = i.text[0] == 's';
  const u64 base = i.offset + (is_flat ? 0 : w.uniform(i.at.back(), 8, false));
  Lanes<u64> offsets;
  if (i.at[operand].count == 2) {
    offsets = w.read<u64>(i, operand);
  } else {
    std::ranges::copy(w.read<u32>(i, operand), offsets.begin());
  }
  each_active(w, [&](int lane) {
    const u64 address = base + offsets[lane], segment = is_flat ? address >> 32 << 32 : 0;
    f(lane, is_scratch || segment == kPrivateBase ? private_memory(w, lane, address, bytes)
            : segment == kSharedBase              ? shared_memory(w, address, bytes)
                                                  : global_memory(address, bytes));
  });
}

template <bool kStores, int kBytes, int kShift = 0>
void access(Wave& w, const Instruction& i) {
  each_address(w, i, !kStores, kBytes, [&](int lane, char* memory) {
    move<kStores, kBytes, kShift>(w, i.at[kStores].index, lane, memory);
  });
}

// With kUnit, there are two values, at offsets that count in such units.
template <bool kStores, int kBytes, int kUnit = 0, int kShift = 0>
void access_shared(Wave& w, const Instruction& i) {
  each_active(w, [&](int lane) {
    const u32 address = w.v[i.at[!kStores].index][lane];
    for (int part = 0; part < (kUnit ? 2 : 1); ++part) {
      const int offset = kUnit ? (part ? i.offset1 : i.offset0) * kUnit : i.offset;
      const int index = kStores ? i.at[1 + part].index : i.at[0].index + part * kBytes / 4;
      move<kStores, kBytes, kShift>(w, index, lane, shared_memory(w, address + offset, kBytes));
    }
  });
}

// For atomics that return nothing.
template <class T, class F>
void update(const Wave& w, const Instruction& i, int lane, char* memory, F f) {
  T& value = *reinterpret_cast<T*>(memory);
  value = f(value, std::bit_cast<T>(w.v[i.at[1].index][lane]));
}

template <class T, class F>
void update_shared(Wave& w, const Instruction& i, F f) {
  each_active(w, [&](int lane) {
    update<T>(w, i, lane, shared_memory(w, w.v[i.at[0].index][lane] + i.offset, 4), f);
  });
}

template <int kWords>
void add_width(Table& table) {
  const std::string width = kWords == 1 ? "dword" : "dwordx" + std::to_string(kWords);
  for (const std::string segment : {"flat", "global", "scratch"}) {
    table[segment + "_load_" + width] = access<false, 4 * kWords>;
    table[segment + "_store_" + width] = access<true, 4 * kWords>;
  }
  const std::string bits = "_b" + std::to_string(32 * kWords);
  table["ds_read" + bits] = access_shared<false, 4 * kWords>;
  table["ds_write" + bits] = access_shared<true, 4 * kWords>;
  if constexpr (kWords <= 2) {
    table["ds_read2" + bits] = access_shared<false, 4 * kWords, 4 * kWords>;
    table["ds_write2" + bits] = access_shared<true, 4 * kWords, 4 * kWords>;
    table["ds_read2st64" + bits] = access_shared<false, 4 * kWords, 256 * kWords>;
    table["ds_write2st64" + bits] = access_shared<true, 4 * kWords, 256 * kWords>;
  }
}

}  // namespace

void allow(const void* begin, u64 bytes) { allowed.emplace(u64(begin), u64(begin) + bytes); }

void forget_allowed() { allowed.clear(), recent_begin = recent_end = 0; }

char* global_memory(u64 address, u64 bytes) {
  for (auto range = allowed.begin(); address < recent_begin || address + bytes > recent_end;
       ++range) {
    if (range == allowed.end()) throw std::runtime_error("outside every tensor of the call");
    recent_begin = range->first, recent_end = range->second;
  }
  return reinterpret_cast<char*>(address);
}

void add_memory(Table& table) {
  for (const std::string width : {"", "x2", "x4", "x8", "x16"}) {
    table["s_load_dword" + width] = ACTION {
      const u64 address = w.pair(i.at[1].index) + w.uniform(i.at[2], 4, false) + i.offset;
      const int bytes = 4 * i.at[0].count;
      std::memcpy(&w.s[i.at[0].index], global_memory(address & ~u64{3}, bytes), bytes);
    };
  }
  add_width<1>(table), add_width<2>(table), add_width<3>(table), add_width<4>(table);
  for (const std::string segment : {"flat", "global", "scratch"}) {
    table[segment + "_load_ubyte"] = access<false, 1>;
    table[segment + "_load_sbyte"] = ACTION {
      each_address(w, i, 1, 1, [&](int lane, char* at) { w.v[i.at[0].index][lane] = int8_t(*at); });
    };
    table[segment + "_load_ushort"] = access<false, 2>;
    table[segment + "_store_byte"] = access<true, 1>;
    table[segment + "_store_short"] = access<true, 2>;
    table[segment + "_store_short_d16_hi"] = access<true, 2, 16>;
  }
  table["ds_read_u16"] = access_shared<false, 2>;
  table["ds_write_b16"] = access_shared<true, 2>;
  table["ds_write_b16_d16_hi"] = access_shared<true, 2, 0, 16>;

  table["global_atomic_add_f32"] = ACTION {
    each_address(w, i, 0, 4, [&](int lane, char* at) { update<f32>(w, i, lane, at, std::plus{}); });
  };
  table["ds_or_b32"] = ACTION { update_shared<u32>(w, i, std::bit_or{}); };
  table["ds_bpermute_b32"] = ACTION {
    const Lanes<u32> addresses = w.read<u32>(i, 1), values = w.read<u32>(i, 2);
    Lanes<u32> result;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int from = (addresses[lane] + i.offset) / 4 % kLanes;
      result[lane] = w.exec() >> from & 1 ? values[from] : 0;
    }
    w.write(i.at[0], result);
  };
}

}  // namespace emulator
