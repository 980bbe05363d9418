// The entry points. Inputs have any strides; outputs are contiguous unless noted, and come last.
// ndsgd_kernels/ops has checked the shapes and dtypes, and says what each kernel computes.
#pragma once

#include <optional>
#include <vector>

#include "cpu/view.h"

namespace nk {

using Views = std::vector<View>;
using Sizes = std::vector<int64_t>;

void add_noise(const Views& tensors, const std::vector<double>& scales,
               const std::vector<double>& stds, const Sizes& offsets, const View& state);

void sample_squared_norms(const Views& grads, const View& squares);
void per_sample_norms(const Views& grads, const View& norms);
void weighted_sum(const Views& grads, const View& weights, const Views& sums);
void clip_accumulate(const Views& grads, double max_grad_norm, double deviation,
                     const std::optional<View>& state, const Views& sums);

void outer_squared_norms(const View& a, const View& g, const View& squares);
void weighted_weight_grad(const View& a, const View& g, const View& weights, const View& sum);

// `grads` is stored as [B, Cin/groups, *k, Cout].
void conv_sample_grads(const View& x, const View& g, const Sizes& kernel_size, const Sizes& stride,
                       const Sizes& padding, const Sizes& dilation, int64_t groups,
                       const View& grads, const View& squares);
void conv_squared_norms(const View& x, const View& g, const Sizes& kernel_size, const Sizes& stride,
                        const Sizes& padding, const Sizes& dilation, int64_t groups,
                        const View& squares);
void weighted_conv(const View& x, const View& g, const View& weights, const Sizes& kernel_size,
                   const Sizes& stride, const Sizes& padding, const Sizes& dilation, int64_t groups,
                   const View& sum);

void affine_sample_grads(const View& x, const View& g, const std::optional<View>& mean,
                         const std::optional<View>& rstd, const View& dweight, const View& dbias);

void embedding_squared_norms(const View& ids, const View& g, int64_t padding_idx,
                             const View& squares);

// Element i of a float32 or float64 vector.
inline double element(const View& vector, int64_t i) {
  i *= vector.stride[0];
  return vector.dtype == DType::kFloat64 ? vector.as<double>()[i] : vector.as<float>()[i];
}

}  // namespace nk
