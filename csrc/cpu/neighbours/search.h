// The entry points, and the four ways to visit the pairs of a search.
#pragma once

#include <optional>

#include "cpu/neighbours/problem.h"

namespace nk::neighbours {

// x is [B, N, D] and reference [B, M, D], with a last stride of 1; the other tensors are
// contiguous.
void search(const View& x, const std::optional<View>& reference, const View& distances,
            const View& indices, const std::optional<View>& estimates,
            std::function<void(double)> report);

// `grad` is for the estimates if they are given, and otherwise for the distances.
void backward(const View& grad, const View& x, const std::optional<View>& reference,
              const std::optional<View>& estimates, const View& distances, const View& indices,
              const View& to_x, const std::optional<View>& to_reference);

constexpr int64_t kMostTreeFeatures = 16;

void search_directly(const Problem& problem, int workers);
void sweep_self(const Problem& problem, int workers);
void sweep_reference(const Problem& problem, int workers);
void search_tree(const Problem& problem, int workers);

}  // namespace nk::neighbours
