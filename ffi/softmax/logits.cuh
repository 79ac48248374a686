// Reads x * scale + slope * mask. Elements that the mask drops, and those past the row's end, are -infinity.
#pragma once

#include "softmax/work.cuh"

namespace jax_ssm::softmax {

// A mask's element is of a floating type M, or a byte for a boolean.
template <typename M>
__device__ __forceinline__ float additive(M element) {
  if constexpr (std::is_same_v<M, uint8_t>) return element ? 0.f : -INFINITY;
  return static_cast<float>(element);
}

template <typename M>
__device__ __forceinline__ M dropped() {
  return static_cast<M>(std::is_same_v<M, uint8_t> ? 0.f : -INFINITY);
}

// The mask of one vector of x.
template <typename M, int kSize>
struct MaskVector {
  Vector<M, kSize> vector;

  __device__ __forceinline__ static MaskVector dropped() {
    MaskVector mask;
#pragma unroll
    for (Pair<M>& pair : mask.vector.pairs) pair = pack<M>({-INFINITY, -INFINITY});
    return mask;
  }

  __device__ __forceinline__ void to(float* values) const { vector.to(values); }
};

template <int kSize>
struct alignas(kSize) MaskVector<uint8_t, kSize> {
  uint32_t words[kSize / 4];

  __device__ __forceinline__ static MaskVector dropped() { return {}; }

  __device__ __forceinline__ void to(float* values) const {
#pragma unroll
    for (int j = 0; j < kSize; ++j) values[j] = words[j / 4] & 0xffu << j % 4 * 8 ? 0.f : -INFINITY;
  }
};

template <typename T>
class Logits {
 public:
  static constexpr int kSize = ThreadColumns<T, 1>::kSize;

  __device__ __forceinline__ Logits(const ForwardParams& params, const ThreadColumns<T, 1>& columns)
      : params_(params), columns_(columns) {
    uint32_t rest = columns.row, slope = 0;
#pragma unroll
    for (int i = 0; i < kMaxAxes; ++i) {
      if (i >= params.broadcast.rank) break;
      const Broadcast::Axis& axis = params.broadcast.axes[i];
      const uint32_t outer = i + 1 < params.broadcast.rank ? rest / axis.extent : 0, index = rest - outer * axis.extent;
      mask_start_ += index * axis.mask_stride;
      slope += index * axis.slope_stride;
      rest = outer;
    }
    if (params.slopes) slope_ = params.slopes[slope];
  }

  __device__ __forceinline__ void load(int batch, float (&logits)[ThreadColumns<T, 1>::kValues]) const {
    Vector<T> packed[kVectors];
    columns_.load(0, batch, packed);
    if (params_.mask.data) {
      with_mask([&](const auto* mask) { load_mask(mask, batch, logits); });
      combine(packed, logits, [&](int, float x, float mask) { return apply(x, mask); });
    } else {
      combine(packed, logits,
              [&](int i, float x, float) { return fmaf(x, params_.scale, columns_.has(batch, i) ? 0.f : -INFINITY); });
    }
  }

  __device__ __forceinline__ void load_edges(float (&logits)[kEdges]) const {
    const T x[] = {columns_.load_edge(0, 0), columns_.load_edge(0, 1)};
#pragma unroll
    for (int edge = 0; edge < kEdges; ++edge) {
      const int column = columns_.edge_column(edge);
      float added = column == ThreadColumns<T, 1>::kNone ? -INFINITY : 0.f;
      if (params_.mask.data && column != ThreadColumns<T, 1>::kNone) {
        with_mask([&](const auto* mask) { added = additive(mask[column * params_.mask.step]); });
      }
      logits[edge] = apply(static_cast<float>(x[edge]), added);
    }
  }

 private:
  // Calls `f` with a typed pointer to the row's mask.
  template <typename F>
  __device__ __forceinline__ void with_mask(F f) const {
    const Mask& mask = params_.mask;
    if (mask.dtype == DType::kBool) return f(static_cast<const uint8_t*>(mask.data) + mask_start_);
    if (mask.dtype == DType::kFloat32) return f(static_cast<const float*>(mask.data) + mask_start_);
    if (mask.dtype == DType::kBfloat16) return f(static_cast<const bfloat16*>(mask.data) + mask_start_);
    f(static_cast<const float16*>(mask.data) + mask_start_);
  }

  template <typename M>
  __device__ __forceinline__ void load_mask(const M* mask, int batch,
                                            float (&values)[ThreadColumns<T, 1>::kValues]) const {
    if (params_.mask.step == 0) {
      const float all = additive(*mask);
#pragma unroll
      for (int j = 0; j < kVectors * kSize; ++j) values[j] = columns_.has(batch, j / kSize) ? all : -INFINITY;
    } else if ((mask_start_ - columns_.start) % kSize == 0) {
      MaskVector<M, kSize> vectors[kVectors];
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        vectors[i] = MaskVector<M, kSize>::dropped();
        if (columns_.has(batch, i))
          vectors[i] = *reinterpret_cast<const MaskVector<M, kSize>*>(mask + columns_.column(batch, i));
      }
#pragma unroll
      for (int i = 0; i < kVectors; ++i) vectors[i].to(values + i * kSize);
    } else {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const M* run = mask + columns_.column(batch, i);
#pragma unroll
        for (int j = 0; j < kSize; ++j)
          values[i * kSize + j] = additive(columns_.has(batch, i) ? run[j] : dropped<M>());
      }
    }
  }

  // Replaces each of `values` by f(its vector's number, its x, itself).
  template <typename F>
  __device__ __forceinline__ static void combine(const Vector<T> (&packed)[kVectors], float* values, F f) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float x[kSize];
      packed[i].to(x);
#pragma unroll
      for (int j = 0; j < kSize; ++j) values[i * kSize + j] = f(i, x[j], values[i * kSize + j]);
    }
  }

  __device__ __forceinline__ float apply(float x, float mask) const {
    return mask == -INFINITY ? mask : fmaf(x, params_.scale, slope_ * mask);
  }

  const ForwardParams& params_;
  const ThreadColumns<T, 1>& columns_;
  int64_t mask_start_ = 0;
  float slope_ = 1.f;
};

}  // namespace jax_ssm::softmax
