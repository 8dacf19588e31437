// Strassen's way: a product of halved matrices takes seven products of sums of quarters, not eight.
#pragma once

#include <vector>

namespace {

struct Term {
  int row, column, sign;  // of a part of a matrix
};

struct Terms {
  Term each[4];
  int count = 0;
};

// Parts of tokens are [token][depth], of weights [depth][output], and of results [token][output].
struct PartProduct {
  Terms tokens, weights, results;
};

// The matrices have 2^levels parts each way. With no levels, it is the plain product.
inline std::vector<PartProduct> part_products(int levels) {
  constexpr int kSigns[7][3][4] = {
      {{1, 0, 0, 1}, {1, 0, 0, 1}, {1, 0, 0, 1}},  {{0, 0, 1, 1}, {1, 0, 0, 0}, {0, 0, 1, -1}},
      {{1, 0, 0, 0}, {0, 1, 0, -1}, {0, 1, 0, 1}}, {{0, 0, 0, 1}, {-1, 0, 1, 0}, {1, 0, 1, 0}},
      {{1, 1, 0, 0}, {0, 0, 0, 1}, {-1, 1, 0, 0}}, {{-1, 0, 1, 0}, {1, 1, 0, 0}, {0, 0, 0, 1}},
      {{0, 1, 0, -1}, {0, 0, 1, 1}, {1, 0, 0, 0}}};
  const auto halved = [](const Terms& terms, const int (&signs)[4]) {
    Terms made;
    for (int i = 0; i < terms.count; ++i)
      for (int quarter = 0; quarter < 4; ++quarter)
        if (const Term& term = terms.each[i]; signs[quarter])
          made.each[made.count++] = {2 * term.row + quarter / 2, 2 * term.column + quarter % 2,
                                     term.sign * signs[quarter]};
    return made;
  };
  const Terms whole{{{0, 0, 1}}, 1};
  if (!levels) return {{whole, whole, whole}};
  std::vector<PartProduct> all;
  for (const PartProduct& each : part_products(levels - 1))
    for (const auto& signs : kSigns)
      all.push_back({halved(each.tokens, signs[0]), halved(each.weights, signs[1]),
                     halved(each.results, signs[2])});
  return all;
}

}  // namespace
