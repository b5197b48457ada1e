// One engine, which all streams share. Work takes whatever time the work issued before it has left free.
#pragma once

#include <iterator>
#include <map>

namespace oomless::timeline {

class Engine {
 public:
  // Calls `on_piece(begin, end)` for each stretch that it takes, and returns the end of the last.
  template <class OnPiece>
  double occupy(double ready, double seconds, const OnPiece& on_piece) {
    auto next = busy_.upper_bound(ready);
    auto mine = next != busy_.begin() && std::prev(next)->second >= ready ? std::prev(next)
                                                                          : busy_.emplace_hint(next, ready, ready);
    for (; next != busy_.end() && mine->second + seconds >= next->first; next = busy_.erase(next)) {
      seconds -= next->first - mine->second;
      on_piece(mine->second, next->first);
      mine->second = next->second;
    }
    on_piece(mine->second, mine->second + seconds);
    return mine->second += seconds;
  }

  void forget_before(double time) {
    while (!busy_.empty() && busy_.begin()->second < time) busy_.erase(busy_.begin());
  }

 private:
  std::map<double, double> busy_;
};

}  // namespace oomless::timeline
