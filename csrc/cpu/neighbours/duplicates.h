// Of many equal rows only the first few can be anyone's neighbours, since ties go to the lower
// index. No score can tell the others from those, so they are removed before a search.
#pragma once

#include <vector>

#include "cpu/neighbours/problem.h"

namespace nk::neighbours {

// How many copies the average row has, estimated from about 2√count rows.
double copies_per_row(const Points& points);

struct Copy {
  int32_t first;    // the lowest row with the same bytes
  int32_t earlier;  // how many such rows come before this one
};
std::vector<Copy> find_copies(const Points& points, int workers);

// Solves `problem` by calling `solve` on one that lacks the surplus copies.
void search_without_copies(const Problem& problem, int workers,
                           void (*solve)(const Problem&, int workers));

}  // namespace nk::neighbours
