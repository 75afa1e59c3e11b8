#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <span>

#include <gdrpc/butil/error.h>
#include <gdrpc/butil/text.h>
#include <gdrpc/butil/units.h>

namespace gdrpc {
namespace {

struct Unit {
  std::string_view name;
  double scale;
};

constexpr Unit kSizeUnits[] = {
    {"B", 1}, {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};
constexpr Unit kTimeUnits[] = {{"ns", 1},  {"us", 1e3},   {"ms", 1e6},
                               {"s", 1e9}, {"min", 60e9}, {"h", 3600e9}};

struct Quantity {
  double number;
  std::string unit;  // In lower case.
};

std::optional<Quantity> ReadQuantity(std::string_view text) {
  text = TrimSpace(text);
  double number = 0;
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, number, std::chars_format::fixed);
  if (error != std::errc() || std::signbit(number) || !std::isfinite(number)) return std::nullopt;
  std::string unit(TrimSpace({rest, end}));
  for (char& c : unit) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return Quantity{number, unit};
}

std::optional<double> SizeScale(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string_view("kmgt").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (power == std::string_view::npos) return std::nullopt;
  if (!rest.empty() && rest != "b" && rest != "i" && rest != "ib") return std::nullopt;
  return kSizeUnits[power + 1].scale;
}

std::string Format(double value, std::span<const Unit> units) {
  const Unit* unit = &units.front();
  for (const Unit& larger : units) {
    if (std::abs(value) >= larger.scale) unit = &larger;
  }
  return fmt::format("{} {}", std::round(value / unit->scale * 100) / 100, unit->name);
}

}  // namespace

Result<size_t> ParseSize(std::string_view text) {
  const std::optional<Quantity> quantity = ReadQuantity(text);
  const std::optional<double> scale = quantity ? SizeScale(quantity->unit) : std::nullopt;
  if (!scale) {
    return Error(Code::kInvalidArgument, "{} is not a size: write it like 4096, 64K or 1.5GiB",
                 Quote(text));
  }
  const double bytes = quantity->number * *scale;
  if (bytes >= 0x1p53)
    return Error(Code::kInvalidArgument, "the size {} is too large", Quote(text));
  if (*scale == 1 && bytes != std::floor(bytes)) {
    return Error(Code::kInvalidArgument, "{} is not a whole number of bytes", Quote(text));
  }
  return static_cast<size_t>(std::llround(bytes));
}

std::string FormatSize(size_t bytes) { return Format(static_cast<double>(bytes), kSizeUnits); }

Result<std::chrono::nanoseconds> ParseDuration(std::string_view text) {
  if (const std::optional<Quantity> quantity = ReadQuantity(text)) {
    if (quantity->number == 0 && quantity->unit.empty()) return std::chrono::nanoseconds(0);
    for (const Unit& unit : kTimeUnits) {
      if (unit.name != quantity->unit) continue;
      const double nanoseconds = quantity->number * unit.scale;
      if (nanoseconds < 0x1p62) return std::chrono::nanoseconds(std::llround(nanoseconds));
      return Error(Code::kInvalidArgument, "the duration {} is too long", Quote(text));
    }
  }
  return Error(Code::kInvalidArgument,
               "{} is not a duration: write it with a unit, like 50us, 500ms, 30s or 2min",
               Quote(text));
}

std::string FormatDuration(std::chrono::nanoseconds duration) {
  return Format(static_cast<double>(duration.count()), kTimeUnits);
}

}  // namespace gdrpc
