// The entry points, and the ways to visit the pairs of a search.
#pragma once

#include <memory>
#include <optional>

#include "cpu/neighbours/problem.h"

namespace nk::neighbours {

using Report = std::function<void(double)>;

// x is [B, N, D] and reference [B, M, D], or both lack the first axis. Their last stride is 1, and
// the other tensors are contiguous. The dtype of x holds that of the reference. A basis, [D,
// directions] of float32 with orthonormal columns, may make a search of one set faster.
void search(const View& x, const std::optional<View>& reference, Metric metric,
            const std::optional<View>& basis, const View& distances, const View& indices,
            const std::optional<View>& estimates, Report report);

// x is [N, D] and reference [M, D]. Each row of `ranges` is a set: where its queries begin and end,
// and where its points do.
void search_ragged(const View& x, const std::optional<View>& reference, Metric metric,
                   const View& ranges, const View& distances, const View& indices, Report report);

// `grad` is for the estimates if they are given, and otherwise for the distances.
void backward(const View& grad, const View& x, const std::optional<View>& reference, Metric metric,
              const std::optional<View>& estimates, const View& distances, const View& indices,
              const View& to_x, const std::optional<View>& to_reference);

class Codes;
class Tree;

// What searches of one reference can share. The reference, [M, D], must outlive it unchanged.
class Index {
 public:
  Index(const View& reference, Metric metric, const std::optional<View>& basis);

  // `excluded` is [M] booleans.
  void search(const View& x, const std::optional<View>& excluded, const View& distances,
              const View& indices, Report report) const;

 private:
  Points points_;
  Metric metric_;
  std::shared_ptr<const Basis> basis_;
  std::shared_ptr<const Codes> codes_;
  std::shared_ptr<const Tree> tree_;     // only if the points have few features
  std::vector<int32_t> earlier_copies_;  // of each point, only if many have some
};

constexpr int64_t kMostTreeFeatures = 16;

void search_directly(const Problem& problem, int workers);
void scan(const Problem& problem, int workers);
// These take no inner products.
void sweep_self(const Problem& problem, int workers);
void sweep_reference(const Problem& problem, int workers);
bool sweep_projected(const Problem& problem, int workers);  // false if it declines
void search_tree(const Problem& problem, const Tree& tree, int workers);

std::shared_ptr<const Tree> build_tree(const Points& points, Metric metric, Job* job, int workers);

}  // namespace nk::neighbours
