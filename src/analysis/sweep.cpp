#include "analysis/sweep.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <set>

#include "base/error.h"
#include "base/strings.h"

namespace oomless::analysis {
namespace {

constexpr double kFlat = 1.05;  // the most that a setting which hardly matters adds, for twice its value
constexpr int kMostSearchRuns = 6;

template <typename T>
std::optional<T> positive_number(std::string_view text) {
  T number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size() || !(number > 0 && number < 1e15)) return std::nullopt;
  return number;
}

double number_of(const SweepPoint& point) { return positive_number<double>(point.value).value_or(0); }

std::vector<SweepPoint> measured_points(const Trend& trend) {
  std::vector<SweepPoint> points = trend.points;
  std::erase_if(points, [](const SweepPoint& point) { return !point.measured.failure.empty(); });
  return points;
}

// The p for which constant + factor * x^p passes through three points.
double exponent_through(const SweepPoint& a, const SweepPoint& b, const SweepPoint& c) {
  const double ratio = static_cast<double>(c.measured.pass_peak - b.measured.pass_peak) /
                       static_cast<double>(std::max<Bytes>(b.measured.pass_peak - a.measured.pass_peak, 1));
  const double left = number_of(a) / number_of(b), right = number_of(c) / number_of(b);
  double low = 0.05, high = 6;
  for (int round = 0; round < 40; ++round) {
    const double middle = (low + high) / 2;
    ((std::pow(right, middle) - 1) / (1 - std::pow(left, middle)) < ratio ? low : high) = middle;
  }
  return low;
}

void classify(Trend& trend) {
  const std::vector<SweepPoint> points = measured_points(trend);
  trend.growth = "unknown";
  if (points.size() < 2) return;
  const auto need = [](const SweepPoint& point) {
    return static_cast<double>(std::max<Bytes>(point.measured.required, 1));
  };
  if (!trend.numeric) {
    const auto [least, most] = std::ranges::minmax(points, {}, need);
    trend.factor = need(most) / need(least);
    trend.growth = trend.factor < kFlat ? "flat" : "differs";
    return;
  }
  const double doublings = std::log2(number_of(points.back()) / number_of(points.front()));
  const double whole = need(points.back()) / need(points.front());
  trend.factor = std::pow(whole, 1 / doublings);
  const bool decides = points.front().measured.fits != points.back().measured.fits;
  if (!decides && std::max(trend.factor, 1 / trend.factor) < kFlat && std::max(whole, 1 / whole) < kFlat * kFlat) {
    trend.growth = "flat";
  } else if (whole < 1 || points.size() == 2) {
    trend.growth = whole < 1 ? "falls" : "grows";
  } else {
    const double power = exponent_through(points.end()[-3], points.end()[-2], points.back());
    trend.growth = power < 0.7    ? "sublinear"
                   : power < 1.45 ? "linear"
                   : power < 2.5  ? "quadratic"
                   : power < 3.5  ? "cubic"
                                  : "quartic";
  }
}

// Tries only multiples of what divides all listed values: sizes often have to be multiples of 8 or 64.
void narrow(Trend& trend, Bytes capacity, const std::function<Measurement(const std::string&)>& measure) {
  std::int64_t unit = 0;
  for (const SweepPoint& point : trend.points) {
    const auto number = positive_number<std::int64_t>(point.value);
    if (!number) return;
    unit = std::gcd(unit, *number);
  }
  for (int run = 0; run < kMostSearchRuns; ++run) {
    const auto fitting =
        std::find_if(trend.points.rbegin(), trend.points.rend(), [](const SweepPoint& at) { return at.measured.fits; });
    if (fitting == trend.points.rend() || fitting == trend.points.rbegin()) return;
    const SweepPoint &low = *fitting, &high = *fitting.base();
    const auto gap = std::llround((number_of(high) - number_of(low)) / static_cast<double>(unit));
    if (gap < 2 || !high.measured.failure.empty()) return;
    // Interpolating along the curve mostly hits at once. Where the curve has a kink, halving ends the creeping.
    const SweepPoint* third = &high != &trend.points.back() ? &high + 1
                              : &low != trend.points.data() ? &low - 1
                                                            : nullptr;
    double power = 1;
    if (third && third->measured.failure.empty()) {
      power = third < &low ? exponent_through(*third, low, high) : exponent_through(low, high, *third);
    }
    const double rise = static_cast<double>(std::max<Bytes>(high.measured.required - low.measured.required, 1));
    const double share = std::clamp(static_cast<double>(capacity - low.measured.required) / rise, 0.0, 1.0);
    const double limit =
        std::pow(std::lerp(std::pow(number_of(low), power), std::pow(number_of(high), power), share), 1 / power);
    const double wanted = run == 3 ? gap / 2.0 : (limit - number_of(low)) / static_cast<double>(unit);
    const auto units = static_cast<std::int64_t>(std::clamp(wanted, 1.0, gap - 1.0));
    const std::string value = std::to_string(std::llround(number_of(low)) + units * unit);
    trend.points.insert(fitting.base(), {value, measure(value), true});
  }
}

}  // namespace

Setting Setting::parse(std::string_view text) {
  const auto refusal = [&](std::string_view why) {
    return UserError(fmt::format("--vary {}: {}. Write it like --vary batch=1,2,4.", text, why));
  };
  const std::size_t equals = text.find('=');
  if (equals == std::string_view::npos || equals == 0) throw refusal("it needs a name and values");
  Setting setting{std::string(trimmed(text.substr(0, equals))), {}};
  for (std::size_t at = equals + 1; at <= text.size();) {
    const std::size_t comma = std::min(text.find(',', at), text.size());
    const std::string value(trimmed(text.substr(at, comma - at)));
    if (value.empty()) throw refusal("a value is empty");
    const auto same = [&](const std::string& known) {
      return known == value ||
             (positive_number<double>(value) && positive_number<double>(value) == positive_number<double>(known));
    };
    if (std::ranges::none_of(setting.values, same)) setting.values.push_back(value);
    at = comma + 1;
  }
  return setting;
}

Measurement Measurement::of(const Result& result) {
  const Device& device = result.worst_device();
  const auto peak_in = [&](trace::Phase phase) { return device.phase_peaks[static_cast<std::size_t>(phase)]; };
  const Bytes pass_peak =
      std::max({peak_in(trace::Phase::forward), peak_in(trace::Phase::backward), peak_in(trace::Phase::validation)});
  return {.fits = result.fits,
          .too_close = result.too_close,
          .required = device.required,
          .peak_allocated = device.peak_allocated,
          .pass_peak = pass_peak > 0 ? pass_peak : device.peak_allocated,
          .cause = result.causes.empty() ? "" : result.causes.front().id};
}

bool Sweep::anything_fits() const {
  return std::ranges::any_of(trends, [](const Trend& trend) { return trend.largest_fitting.has_value(); });
}

Sweep sweep(const std::vector<Setting>& settings, const Card& card,
            const std::function<Measurement(const Choice&)>& measure) {
  Sweep result{.card = card};
  for (const Setting& setting : settings) result.base[setting.name] = setting.values.front();
  result.at_base = measure(result.base);
  for (const Setting& setting : settings) {
    const auto measure_value = [&](const std::string& value) {
      Choice choice = result.base;
      choice[setting.name] = value;
      return choice == result.base ? result.at_base : measure(choice);
    };
    Trend& trend = result.trends.emplace_back(Trend{.name = setting.name});
    for (const std::string& value : setting.values) trend.points.push_back({value, measure_value(value)});
    trend.numeric = std::ranges::all_of(trend.points, [](const SweepPoint& point) { return number_of(point) > 0; });
    if (trend.numeric) std::ranges::sort(trend.points, {}, number_of);
    classify(trend);
    if (trend.numeric) narrow(trend, card.capacity, measure_value);
    Bytes most = -1;
    for (const SweepPoint& point : trend.points) {
      if (!point.measured.fits || (!trend.numeric && point.measured.required <= most)) continue;
      trend.largest_fitting = point.value;
      most = point.measured.required;
    }
  }
  std::ranges::stable_sort(result.trends, std::greater(),
                           [](const Trend& trend) { return std::abs(std::log(trend.factor)); });
  return result;
}

void require_placeholders(const std::vector<std::string>& command, const std::vector<Setting>& settings) {
  if (settings.empty()) {
    throw UserError("Nothing to vary. For example: oomless sweep --vary n=1,2,4 -- python train.py --batch {n}");
  }
  std::set<std::string> names;
  for (const Setting& setting : settings) {
    if (!names.insert(setting.name).second) throw UserError(fmt::format("--vary names '{}' twice.", setting.name));
    if (substituted(command, {{setting.name, ""}}) == command) {
      throw UserError(
          fmt::format("The command has no {{{0}}}, so varying '{0}' would change nothing. Put {{{0}}} where "
                      "the value goes.",
                      setting.name));
    }
  }
}

std::vector<std::string> substituted(std::vector<std::string> command, const Choice& choice) {
  for (std::string& word : command) {
    for (std::size_t open = word.find('{'); open != std::string::npos; open = word.find('{', open)) {
      const std::size_t close = word.find('}', open);
      const auto setting =
          close == std::string::npos ? choice.end() : choice.find(word.substr(open + 1, close - open - 1));
      if (setting != choice.end()) word.replace(open, close + 1 - open, setting->second);
      open += setting == choice.end() ? 1 : setting->second.size();
    }
  }
  return command;
}

std::vector<Card> cards_with_room(Bytes required, const Card& card) {
  std::vector<Card> cards = known_cards();
  std::erase_if(cards, [&](const Card& other) { return required - card.context + other.context > other.capacity; });
  std::ranges::stable_sort(cards, {}, &Card::capacity);
  return cards;
}

}  // namespace oomless::analysis
