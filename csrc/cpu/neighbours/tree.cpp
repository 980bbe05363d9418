// A k-d tree, for many points with few features, where most pairs need no score.
#include <algorithm>
#include <vector>

#include "cpu/neighbours/rows.h"
#include "cpu/neighbours/search.h"
#include "cpu/neighbours/shortlists.h"
#include "cpu/threads.h"

namespace nk::neighbours {
namespace {

constexpr int64_t kLeaf = 32;

// Scores are sums of squared differences, rounded once to float32, so norms play no part.
constexpr Bound::Error kError = {0, 0x1p-60f, 0};

using Point = std::array<double, kMostTreeFeatures>;

}  // namespace

// Node 1 is the root, and node n has the children 2n and 2n + 1. The leaves are all on one level
// and are filled from the left, so a node's number gives its points.
class Tree {
 public:
  Tree(const Points& points, Metric metric, Job* job, int workers)
      : quantiser_(points, metric), width_(points.width), scale_(quantiser_.scale) {
    const Buffer<double> rows(points.count * width_ + kMostTreeFeatures);
    rows_ = rows;
    entries_.reserve(points.count);
    for (int32_t id = 0; id < points.count; ++id)
      if (read_row(points, id, quantiser_.unit, rows + id * width_)) entries_.push_back({0, id});
    count_ = entries_.size();
    while (leaves_ * kLeaf < count_) leaves_ *= 2;
    ids_.resize(round_up(count_, kLeaf));
    coordinates_.resize(ids_.size() * width_, kNaN);
    boxes_.resize(4 * leaves_ * width_, kInfinity);

    for (int64_t level = 1; level <= leaves_; level *= 2) {
      const int64_t size = leaves_ / level * kLeaf, batch = ceil_div(4096, size);
      const int64_t nodes = ceil_div(count_, size);
      parallel_tasks(ceil_div(nodes, batch), workers, [&](int64_t task, int) {
        for (int64_t i = task * batch; i < std::min(nodes, (task + 1) * batch); ++i)
          level < leaves_ ? split(i * size, size) : fill_leaf(i);
        if (job) job->check();
      });
    }
    for (int64_t node = leaves_ - 1; node; --node)
      for (int64_t i = 0; i < 2 * width_; ++i)
        box(node)[i] = std::min(box(2 * node)[i], box(2 * node + 1)[i]);
    entries_ = std::vector<Entry>();
  }

  const Quantiser& quantiser() const { return quantiser_; }
  int64_t count() const { return count_; }
  int32_t id(int64_t position) const { return ids_[position]; }

  // The number of leaves that seed a list.
  int64_t seed_span(int64_t k) const {
    int64_t span = 1;
    while (span < leaves_ && span * kLeaf < 4 * k) span *= 2;
    return span;
  }

  // Offers `point` every neighbour it could have. In a self-search, `own` is its position.
  void search(const Point& point, int64_t own, int64_t span, float* scores, Shortlists& lists,
              Refiner& refiner) const {
    int64_t node = own < 0 ? 1 : (leaves_ + own / kLeaf) / span;
    while (node * span < leaves_)
      node = 2 * node + (gap(point, 2 * node + 1) < gap(point, 2 * node));
    const int64_t first = (node * span - leaves_) * kLeaf;
    const int64_t size = std::min<int64_t>(span * kLeaf, ids_.size() - first);
    for (int64_t i = 0; i < size; i += kWidth) store(scores + i, score(point, first + i));
    if (own >= 0) scores[own - first] = kNaN;
    lists.seed(0, scores, size, 0, ids_.data() + first, refiner);
    for (; node > 1; node /= 2) visit(point, node ^ 1, gap(point, node ^ 1), lists, refiner);
  }

 private:
  struct Entry {
    double key;
    int32_t id;
  };

  // The least of each feature, then the least of its negative.
  double* box(int64_t node) { return &boxes_[2 * node * width_]; }

  const double* row(int64_t position) const { return rows_ + entries_[position].id * width_; }

  // Halves a node along the feature that a sample of its points spreads most in.
  void split(int64_t begin, int64_t size) {
    const int64_t middle = begin + size / 2, end = std::min(count_, begin + size);
    if (middle >= end) return;
    constexpr int kSamples = 32;
    Point spread{};
    const double* previous = row(begin);
    for (int sample = 1; sample < kSamples; ++sample) {
      const double* point = row(begin + (end - begin) * sample / kSamples);
      for (int64_t i = 0; i < width_; ++i) spread[i] += std::abs(point[i] - previous[i]);
      previous = point;
    }
    const int64_t axis = std::max_element(spread.begin(), spread.end()) - spread.begin();
    Entry* entries = entries_.data();
    for (int64_t i = begin; i < end; ++i) entries[i].key = row(i)[axis];
    std::nth_element(entries + begin, entries + middle, entries + end,
                     [](const Entry& a, const Entry& b) { return a.key < b.key; });
  }

  void fill_leaf(int64_t leaf) {
    double* bounds = box(leaves_ + leaf);
    for (int64_t at = leaf * kLeaf; at < std::min(count_, (leaf + 1) * kLeaf); ++at) {
      const double* point = row(at);
      ids_[at] = entries_[at].id;
      for (int64_t i = 0; i < width_; ++i) {
        coordinates_[(at - at % kWidth) * width_ + i * kWidth + at % kWidth] = point[i];
        bounds[i] = std::min(bounds[i], point[i]);
        bounds[width_ + i] = std::min(bounds[width_ + i], -point[i]);
      }
    }
  }

  // The score of the nearest place in a node's box; infinity for an empty node.
  double gap(const Point& point, int64_t node) const {
    const double* bounds = &boxes_[2 * node * width_];
    double sum = 0;
    for (int64_t i = 0; i < width_; ++i) {
      const double outside = greater(bounds[i] - point[i], bounds[width_ + i] + point[i]);
      const double scaled = greater(outside, 0.0) * scale_;
      sum += scaled * scaled;
    }
    return sum;
  }

  NK_INLINE Floats score(const Point& point, int64_t position) const {
    Wide sum{};
    for (int64_t i = 0; i < width_; ++i) {
      const Wide other = load_wide(&coordinates_[position * width_ + i * kWidth]);
      const Doubles low = (other.low - point[i]) * scale_, high = (other.high - point[i]) * scale_;
      sum.low += low * low, sum.high += high * high;
    }
    return to_floats(sum);
  }

  void visit(const Point& point, int64_t node, double least, Shortlists& lists,
             Refiner& refiner) const {
    if (least > lists.limits()[0]) return;
    if (node < leaves_) {
      const double gaps[] = {gap(point, 2 * node), gap(point, 2 * node + 1)};
      const int nearer = gaps[1] < gaps[0];
      visit(point, 2 * node + nearer, gaps[nearer], lists, refiner);
      visit(point, 2 * node + !nearer, gaps[!nearer], lists, refiner);
    } else if (const int64_t first = (node - leaves_) * kLeaf; first < count_) {
      float scores[kLeaf];
      for (int64_t i = 0; i < kLeaf; i += kWidth) store(scores + i, score(point, first + i));
      lists.sift(0, scores, kLeaf, 0, &ids_[first], refiner);
    }
  }

  const Quantiser quantiser_;
  const int64_t width_;
  const double scale_;
  int64_t count_, leaves_ = 1;
  const double* rows_;          // [id][feature], only while the tree is built
  std::vector<Entry> entries_;  // likewise
  std::vector<int32_t> ids_;
  std::vector<double> coordinates_;  // [vector of points][feature][lane]
  std::vector<double> boxes_;
};

std::shared_ptr<const Tree> build_tree(const Points& points, Metric metric, Job* job, int workers) {
  return std::make_shared<Tree>(points, metric, job, workers);
}

void search_tree(const Problem& problem, const Tree& tree, int workers) {
  constexpr int64_t kBatch = 128;
  const Quantiser& quantiser = tree.quantiser();
  const int64_t span = tree.seed_span(problem.k), queries = problem.queries.count;
  Refiner::open(problem, 0, queries);
  // A self-search takes its queries in the tree's order, so that each finds the last one's nodes
  // in the cache. The tree lacks the non-finite ones.
  const int64_t count = problem.self ? tree.count() : queries;
  parallel_tasks(ceil_div(count, kBatch), workers, [&](int64_t task, int) {
    Shortlists lists(problem, quantiser, kError, 1);
    Refiner refiner(problem, Shortlists::capacity(problem));
    const Buffer<float> scores(span * kLeaf);
    const int64_t begin = task * kBatch, end = std::min(count, begin + kBatch);
    Point point;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t query = problem.self ? tree.id(i) : i;
      if (read_row(problem.queries, query, quantiser.unit, point.data()) && tree.count()) {
        lists.start(0, query, 0);
        tree.search(point, problem.self ? i : -1, span, scores, lists, refiner);
        lists.finish(0, 1, refiner);
      }
      Refiner::close(problem, query);
    }
    problem.advance((end - begin) * problem.reference.count);
  });
  for (int64_t query = 0; query < queries && count < queries; ++query)
    if (!is_usable(problem.queries, query, problem.metric)) Refiner::close(problem, query);
}

}  // namespace nk::neighbours
