// The vector unit's arithmetic, lane by lane.
#include <algorithm>
#include <limits>

#include "wave.h"

namespace emulator {
namespace {

// Applies `f` to up to three sources, which are the operands from `first` on.
template <class R, class A, class B, class C, class F>
void apply(Wave& w, const Instruction& i, int first, F f) {
  const int count = i.at.size() - first;
  const Lanes<A> a = w.read<A>(i, first);
  Lanes<B> b;
  Lanes<C> c;
  b = count > 1 ? w.read<B>(i, first + 1) : Lanes<B>{};
  c = count > 2 ? w.read<C>(i, first + 2) : Lanes<C>{};
  Lanes<R> result;
  for (int l = 0; l < kLanes; ++l) result[l] = f(a[l], b[l], c[l], l);
  w.write(i.at[0], result);
}

template <class A, class B, class F>
void compare(Wave& w, const Instruction& i, F f) {
  const Lanes<A> a = w.read<A>(i, 1);
  const Lanes<B> b = w.read<B>(i, 2);
  u64 mask = 0;
  for (int l = 0; l < kLanes; ++l) mask |= u64{f(a[l], b[l])} << l;
  w.set_scalar(i.at[0], mask & w.exec());
}

// a * x + b * y + a carry or borrow, where x and y are 1 or -1.
void carry(Wave& w, const Instruction& i, int x, int y) {
  const Lanes<u32> a = w.read<u32>(i, 2), b = w.read<u32>(i, 3);
  const u64 in = i.at.size() > 4 ? w.uniform(i.at[4], 8, false) : 0;
  Lanes<u32> result;
  u64 out = 0;
  for (int l = 0; l < kLanes; ++l) {
    const i64 sum = i64{a[l]} * x + i64{b[l]} * y + i64(in >> l & 1) * x * y;
    result[l] = sum, out |= u64{sum != result[l]} << l;
  }
  w.write(i.at[0], result);
  w.set_scalar(i.at[1], out & w.exec());
}

template <class T>
void accumulate(Wave& w, const Instruction& i) {
  const Lanes<T> sums = w.read<T>(i, 0);
  apply<T, T, T, T>(w, i, 1, [&](T a, T b, T, int l) { return std::fma(a, b, sums[l]); });
}

// Two floats in each pair of registers. op_sel says which of a source's goes to each half.
template <class F>
void packed(Wave& w, const Instruction& i, F f) {
  Lanes<f32> result[2];
  for (int half = 0; half < 2; ++half) {
    Lanes<f32> sources[3] = {};
    for (int s = 0; s + 1 < int(i.at.size()); ++s) {
      const Operand& o = i.at[s + 1];
      const int upper = (half ? i.op_sel_hi : i.op_sel) >> s & 1;
      const u32 sign = u32((half ? i.neg_hi : i.neg_lo) >> s & 1) << 31;
      const bool in_lanes = o.kind == Operand::kVector;
      const u32 same = in_lanes ? 0 : w.uniform(o, 4, false) >> 32 * upper;
      for (int l = 0; l < kLanes; ++l) {
        sources[s][l] = std::bit_cast<f32>((in_lanes ? w.v[o.index + upper][l] : same) ^ sign);
      }
    }
    for (int l = 0; l < kLanes; ++l)
      result[half][l] = f(sources[0][l], sources[1][l], sources[2][l]);
  }
  for (int half = 0; half < 2; ++half)
    w.write({Operand::kVector, i.at[0].index + half}, result[half]);
}

// A multiply-add whose sources are floats, or halves where op_sel_hi says so.
Lanes<f32> mixed(const Wave& w, const Instruction& i) {
  Lanes<f32> sources[3];
  for (int s = 0; s < 3; ++s) {
    sources[s] = w.read<f32>(i, s + 1);
    if (i.op_sel_hi < 0 || !(i.op_sel_hi >> s & 1)) continue;
    const Operand& o = i.at[s + 1];
    for (int l = 0; l < kLanes; ++l) {
      const f32 x = from_half(w.v[o.index][l] >> 16 * (i.op_sel >> s & 1));
      sources[s][l] = (o.absolute ? std::abs(x) : x) * (o.negated ? -1 : 1);
    }
  }
  for (int l = 0; l < kLanes; ++l)
    sources[0][l] = std::fma(sources[0][l], sources[1][l], sources[2][l]);
  return sources[0];
}

void mixed_to_half(Wave& w, const Instruction& i, int shift) {
  const Lanes<f32> values = mixed(w, i);
  Lanes<u32> both = w.read<u32>(i, 0);
  for (int l = 0; l < kLanes; ++l) {
    both[l] = (both[l] & ~(0xffffu << shift)) | u32{to_half(values[l])} << shift;
  }
  w.write(i.at[0], both);
}

template <class To>
To saturated(double x) {
  using Limits = std::numeric_limits<To>;
  return x != x ? 0 : To(std::clamp<double>(x, Limits::min(), Limits::max()));
}

// From the lowest bit: two kinds of NaN, then the kinds of number from -inf up to +inf.
template <class T>
bool is_of_class(T x, u32 classes) {
  const int kind = std::fpclassify(x);
  const int size = kind == FP_ZERO ? 0 : kind == FP_SUBNORMAL ? 1 : kind == FP_NORMAL ? 2 : 3;
  return classes >> (kind == FP_NAN ? 1 : std::signbit(x) ? 5 - size : 6 + size) & 1;
}

u32 permuted(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (int place = 0; place < 32; place += 8) {
    const int s = selectors >> place & 255;
    const bool ones = s > 12 || (s >= 8 && s < 12 && bytes >> (16 * (s - 8) + 15) & 1);
    result |= u32(s < 8 ? bytes >> 8 * s & 255 : ones ? 255 : 0) << place;
  }
  return result;
}

template <class T>
T field(T value, u32 first, u32 width) {
  return width % 32 == 0 ? 0 : T((value >> first % 32) << (32 - width % 32)) >> (32 - width % 32);
}

template <class T>
T low24(T x) {
  return T(x << 8) >> 8;
}

template <class T>
T normal(T x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(T{}, x) : x;
}

i32 exponent_of(f64 x) {
  int exponent = 0;
  if (std::isfinite(x)) std::frexp(x, &exponent);
  return exponent;
}

}  // namespace

// The result, of type R, from the sources `a`, `b` and `c` in the lane `l`.
#define FROM(first, name, R, A, B, C, result)                                     \
  table["v_" #name] = ACTION {                                                    \
    apply<R, A, B, C>(w, i, first, [&](A a, B b, C c, int l) { return result; }); \
  }
#define MIXED(name, R, A, B, result) FROM(1, name, R, A, B, R, result)
#define OP(name, T, result) FROM(1, name, T, T, T, T, result)
#define REAL(name, result)     \
  OP(name##_f32, f32, result); \
  OP(name##_f64, f64, result)
#define INTEGER(name, result)  \
  OP(name##_i32, i32, result); \
  OP(name##_u32, u32, result); \
  OP(name##_i16, i16, result); \
  OP(name##_u16, u16, result)
#define COMPARE_AS(name, T, result)                       \
  table["v_cmp_" #name "_" #T] = ACTION {                 \
    compare<T, T>(w, i, [](T a, T b) { return result; }); \
  }
#define COMPARE_REALS(name, opposite, result) \
  COMPARE_AS(name, f32, result);              \
  COMPARE_AS(name, f64, result);              \
  COMPARE_AS(opposite, f32, !(result));       \
  COMPARE_AS(opposite, f64, !(result))
#define COMPARE(name, result)           \
  COMPARE_REALS(name, n##name, result); \
  COMPARE_AS(name, u16, result);        \
  COMPARE_AS(name, i16, result);        \
  COMPARE_AS(name, u32, result);        \
  COMPARE_AS(name, i32, result);        \
  COMPARE_AS(name, u64, result);        \
  COMPARE_AS(name, i64, result)

static void add_integers(Table& table) {
  OP(mov_b32, u32, a);
  OP(mov_b64, u64, a);
  table["v_accvgpr_read_b32"] = table["v_accvgpr_write_b32"] = table["v_mov_b32"];
  table["v_accvgpr_mov_b32"] = table["v_mov_b32"];
  FROM(1, cndmask_b32, u32, u32, u32, u64, c >> l & 1 ? b : a);
  INTEGER(add, a + b);
  INTEGER(sub, a - b);
  INTEGER(subrev, b - a);
  OP(saturating_sub_u32, u32, a > b ? a - b : 0);
  table["v_sub_u32 clamp"] = table["v_saturating_sub_u32"];
  INTEGER(min, std::min(a, b));
  INTEGER(max, std::max(a, b));
  table["v_pk_max_u16"] = ACTION {
    if (i.op_sel != 0 || i.op_sel_hi >= 0) throw std::runtime_error("op_sel is not emulated here");
    apply<u32, u32, u32, u32>(w, i, 1, [](u32 a, u32 b, u32, int) {
      return std::max(a >> 16, b >> 16) << 16 | std::max<u16>(a, b);
    });
  };
  OP(min3_i32, i32, std::min({a, b, c}));
  OP(max3_i32, i32, std::max({a, b, c}));
  OP(max3_u32, u32, std::max({a, b, c}));
  OP(med3_i32, i32, std::clamp(c, std::min(a, b), std::max(a, b)));
  OP(add3_u32, u32, a + b + c);
  OP(mul_lo_u16, u16, a * b);
  OP(mul_lo_u32, u32, a * b);
  OP(mul_hi_u32, u32, u64{a} * b >> 32);
  OP(mul_hi_i32, i32, i64{a} * b >> 32);
  OP(mul_u32_u24, u32, low24(a) * low24(b));
  OP(mul_i32_i24, i32, low24(a) * low24(b));
  OP(mul_hi_u32_u24, u32, u64{low24(a)} * low24(b) >> 32);
  OP(mad_u32_u24, u32, low24(a) * low24(b) + c);
  OP(mad_i32_i24, i32, low24(a) * low24(b) + c);
  // The compiler never reads the carry of these two.
  FROM(2, mad_u64_u32, u64, u32, u32, u64, u64{a} * b + c);
  FROM(2, mad_i64_i32, i64, i32, i32, i64, i64{a} * b + c);
  table["v_add_co_u32"] = table["v_addc_co_u32"] = ACTION { carry(w, i, 1, 1); };
  table["v_sub_co_u32"] = table["v_subb_co_u32"] = ACTION { carry(w, i, 1, -1); };
  table["v_subrev_co_u32"] = table["v_subbrev_co_u32"] = ACTION { carry(w, i, -1, 1); };

  OP(not_b32, u32, ~a);
  OP(and_b32, u32, a & b);
  OP(or_b32, u32, a | b);
  OP(xor_b32, u32, a ^ b);
  OP(xnor_b32, u32, ~(a ^ b));
  OP(or3_b32, u32, a | b | c);
  OP(and_or_b32, u32, (a & b) | c);
  OP(xad_u32, u32, (a ^ b) + c);
  OP(bfi_b32, u32, (a & b) | (~a & c));
  OP(bfe_u32, u32, field(a, b, c));
  OP(bfe_i32, i32, field(a, b, c));
  OP(bfrev_b32, u32, __builtin_bitreverse32(a));
  OP(ffbh_u32, u32, a ? std::countl_zero(a) : -1);
  OP(alignbit_b32, u32, (u64{a} << 32 | b) >> c % 32);
  OP(perm_b32, u32, permuted(u64{a} << 32 | b, c));
  OP(lshl_or_b32, u32, a << b % 32 | c);
  OP(lshl_add_u32, u32, (a << b % 32) + c);
  OP(add_lshl_u32, u32, (a + b) << c % 32);
  MIXED(lshl_add_u64, u64, u64, u32, (a << b % 8) + c);
  MIXED(lshlrev_b16, u16, u16, u16, b << a % 16);
  MIXED(lshrrev_b16, u16, u16, u16, b >> a % 16);
  MIXED(ashrrev_i16, i16, u16, i16, b >> a % 16);
  MIXED(lshlrev_b32, u32, u32, u32, b << a % 32);
  MIXED(lshrrev_b32, u32, u32, u32, b >> a % 32);
  MIXED(ashrrev_i32, i32, u32, i32, b >> a % 32);
  MIXED(lshlrev_b64, u64, u32, u64, b << a % 64);
  MIXED(lshrrev_b64, u64, u32, u64, b >> a % 64);
  MIXED(ashrrev_i64, i64, u32, i64, b >> a % 64);
}

static void add_reals(Table& table) {
  REAL(add, a + b);
  REAL(sub, a - b);
  REAL(subrev, b - a);
  REAL(mul, a * b);
  REAL(fma, std::fma(a, b, c));
  table["v_fmaak_f32"] = table["v_fmamk_f32"] = table["v_fma_f32"];
  table["v_fmac_f32"] = accumulate<f32>;
  table["v_fmac_f64"] = accumulate<f64>;
  REAL(min, std::fmin(a, b));
  REAL(max, std::fmax(a, b));
  OP(max3_f32, f32, std::fmax(std::fmax(a, b), c));
  REAL(trunc, std::trunc(a));
  REAL(floor, std::floor(a));
  REAL(rndne, std::nearbyint(a));
  // The hardware's approximations for floats take and give no subnormal numbers.
  OP(rcp_f32, f32, normal(1 / normal(a)));
  OP(rcp_iflag_f32, f32, 1 / a);
  OP(sqrt_f32, f32, std::sqrt(normal(a)));
  OP(rsq_f32, f32, 1 / std::sqrt(normal(a)));
  OP(exp_f32, f32, normal(std::exp2(a)));
  OP(log_f32, f32, std::log2(normal(a)));
  OP(rcp_f64, f64, 1 / a);
  OP(rsq_f64, f64, 1 / std::sqrt(a));
  MIXED(ldexp_f32, f32, f32, i32, std::ldexp(a, b));
  MIXED(ldexp_f64, f64, f64, i32, std::ldexp(a, b));
  OP(frexp_mant_f64, f64, std::ldexp(a, -exponent_of(a)));
  MIXED(frexp_exp_i32_f64, i32, f64, f64, exponent_of(a));
  // A division is a fixed sequence that rounds correctly. Its last step has both operands.
  FROM(2, div_scale_f32, f32, f32, f32, f32, a);
  FROM(2, div_scale_f64, f64, f64, f64, f64, a);
  REAL(div_fmas, a);
  REAL(div_fixup, c / b);

  MIXED(cvt_f32_u32, f32, u32, u32, a);
  MIXED(cvt_f32_i32, f32, i32, u32, a);
  MIXED(cvt_f32_ubyte0, f32, u32, u32, a & 255);
  MIXED(cvt_f32_f64, f32, f64, u32, a);
  MIXED(cvt_f64_u32, f64, u32, u32, a);
  MIXED(cvt_f64_i32, f64, i32, u32, a);
  MIXED(cvt_f64_f32, f64, f32, u32, a);
  MIXED(cvt_u32_f32, u32, f32, u32, saturated<u32>(a));
  MIXED(cvt_i32_f32, i32, f32, u32, saturated<i32>(a));
  MIXED(cvt_i32_f64, i32, f64, u32, saturated<i32>(a));
  MIXED(cvt_f32_f16, f32, u16, u32, from_half(a));
  MIXED(cvt_f16_f32, u16, f32, u32, to_half(a));
  MIXED(pack_b32_f16, u32, u16, u16, a | u32{b} << 16);
  table["v_fma_mix_f32"] = ACTION { w.write(i.at[0], mixed(w, i)); };
  table["v_fma_mixlo_f16"] = ACTION { mixed_to_half(w, i, 0); };
  table["v_fma_mixhi_f16"] = ACTION { mixed_to_half(w, i, 16); };
  table["v_pk_add_f32"] = ACTION {
    packed(w, i, [](f32 a, f32 b, f32) { return a + b; });
  };
  table["v_pk_mul_f32"] = ACTION {
    packed(w, i, [](f32 a, f32 b, f32) { return a * b; });
  };
  table["v_pk_fma_f32"] = ACTION {
    packed(w, i, [](f32 a, f32 b, f32 c) { return std::fma(a, b, c); });
  };
  FROM(1, pk_mov_b32, u64, u64, u64, u64,
       u32(a >> 32 * (i.op_sel & 1)) | b >> 32 * (i.op_sel >> 1 & 1) << 32);
}

void add_vector(Table& table) {
  add_integers(table);
  add_reals(table);

  COMPARE(eq, a == b);
  COMPARE(ne, a != b);
  COMPARE(lt, a < b);
  COMPARE(le, a <= b);
  COMPARE(gt, a > b);
  COMPARE(ge, a >= b);
  COMPARE_REALS(lg, nlg, a < b || a > b);
  COMPARE_REALS(o, u, a == a && b == b);
  table["v_cmp_class_f32"] = ACTION { compare<f32, u32>(w, i, is_of_class<f32>); };
  table["v_cmp_class_f64"] = ACTION { compare<f64, u32>(w, i, is_of_class<f64>); };

  OP(mbcnt_lo_u32_b32, u32, std::popcount(a & ((u64{1} << l) - 1)) + b);
  OP(mbcnt_hi_u32_b32, u32, std::popcount(a & ((u64{1} << l) - 1) >> 32) + b);
  table["v_readfirstlane_b32"] = ACTION {
    w.set_scalar(i.at[0], w.v[i.at[1].index][std::countr_zero(w.exec()) % kLanes]);
  };
  table["v_readlane_b32"] = ACTION {
    w.set_scalar(i.at[0], w.v[i.at[1].index][w.uniform(i.at[2], 4, false) % kLanes]);
  };
  table["v_writelane_b32"] = ACTION {
    w.v[i.at[0].index][w.uniform(i.at[2], 4, false) % kLanes] = w.uniform(i.at[1], 4, false);
  };
}

}  // namespace emulator
