#include "base/secrets.h"

#include <unistd.h>

#include <mutex>
#include <set>
#include <utility>

#include "base/secret_names.h"
#include "base/strings.h"

namespace oomless {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;
constexpr std::string_view kMask = "***";
// A shorter secret is masked only beside its name: alone, it could be any word.
constexpr std::size_t kShortestRemembered = 6;
// These bound the work at each position, so that no text takes quadratic time.
constexpr std::size_t kLongestName = 80, kLongestValue = 4096, kLongestHeldLine = 1 << 20;

// Each is a part of the text that was searched.
using Secrets = std::vector<std::string_view>;

constexpr bool is_in_name(char letter) { return is_alphanumeric(letter) || letter == '_' || letter == '-'; }

std::string_view up_to(std::string_view text, std::string_view ends) {
  text = text.substr(0, kLongestValue);
  return text.substr(0, text.find_first_of(ends));
}

bool skip_spaces(std::string_view& text) {
  const std::size_t count = std::min(text.find_first_not_of(" \t"), text.size());
  text.remove_prefix(count);
  return count > 0;
}

// Inside JSON or a shell's string, a quote has a backslash before it.
std::string_view consume_quote(std::string_view& text) {
  for (const std::string_view quote : {"\"", "'", "\\\"", "\\'"}) {
    if (consume(text, quote)) return quote;
  }
  return {};
}

// A string that was cut short ends with its line.
std::string_view quoted_value(std::string_view text, std::string_view quote) {
  text = up_to(text, "\r\n");
  std::size_t end = text.find(quote);
  while (quote == "\"" && end != kNowhere && end > 0 && text[end - 1] == '\\') end = text.find(quote, end + 1);
  return text.substr(0, end);
}

// `token=args.token` and `password = getpass()` say where a secret is kept, not what it is.
bool is_expression(std::string_view value) {
  const std::string_view start = up_to(value, "([");
  const auto in_identifier = [](char letter) { return is_letter(letter) || letter == '_' || letter == '.'; };
  return std::ranges::all_of(start, in_identifier) && !looks_random(start, 12);
}

// The secret that `rest` gives to `name`, if it does. `in_call` says that the name follows "(" or ",".
std::string_view value_given(std::string_view name, std::string_view rest, bool in_call) {
  const bool flag = name.starts_with('-'), capitals = std::ranges::none_of(name, [](char c) { return c >= 'a'; });
  const bool quoted_name = !consume_quote(rest).empty();
  if (quoted_name) consume(rest, "]");
  const bool spaced = skip_spaces(rest);
  if (rest.starts_with("==") || rest.starts_with("::")) return {};
  const bool annotated = consume(rest, ": str =");
  const bool equals = annotated || consume(rest, "="), colon = !equals && consume(rest, ":");
  const bool listed = !equals && !colon && quoted_name && (flag || capitals) && consume(rest, ",");
  const bool called = name == "login" && consume(rest, "(");
  const bool follows = spaced && (flag || is_one_of(name, {"login", "Bearer"}));
  if (!equals && !colon && !listed && !called && !follows) return {};
  if (!equals || spaced || annotated) skip_spaces(rest);
  if (!equals && consume(rest, "\\\n")) skip_spaces(rest);

  const std::string_view quote = consume_quote(rest);
  bool has_scheme = false;
  for (const char* scheme : {"Bearer ", "Basic ", "Token ", "token "}) has_scheme = has_scheme || consume(rest, scheme);
  if (!quote.empty()) {
    const std::string_view value = quoted_value(rest, quote);
    const bool next_name = listed && (value.starts_with('-') || secrecy_of(value) == Secrecy::certain);
    return !next_name && is_secret(name, value) ? value : std::string_view();
  }
  if (listed || called || (!equals && rest.starts_with('-'))) return {};
  std::string_view value = up_to(rest, in_call || quoted_name ? " \t\r\n\"',)}\x1b" : " \t\r\n\"';&|\x1b");
  if (!is_secret(name, value)) return {};
  value = value.substr(0, value.find_last_not_of(",)\\") + 1);
  if (!is_secret(name, value)) return {};
  if (has_scheme || (flag && equals)) return value;
  // "--hub_token is required" is a sentence, and "password: hunter" a line of a configuration.
  rest.remove_prefix(value.size());
  skip_spaces(rest);
  const bool ends_line = rest.empty() || rest[0] == '\n' || rest[0] == '\r';
  if (flag)
    return is_one_of(value, {"is", "or", "and", "to", "must", "was", "with", "for"}) ? std::string_view() : value;
  const bool plain_word = std::ranges::all_of(value, is_letter) && value != "str" && value != name;
  const bool code = equals ? spaced || annotated || in_call || (!capitals && contains_any(value, {".", "(", "["}))
                           : !(ends_line && plain_word);
  return code && is_expression(value) ? std::string_view() : value;
}

// In "user:password@host" the password; a lone word there is a token if it looks like one.
std::string_view credentials_in(std::string_view address) {
  const std::string_view authority = up_to(address, " \t\r\n/\"'<>");
  const std::size_t at = authority.rfind('@'), colon = authority.find(':');
  if (at == kNowhere) return {};
  if (looks_random(authority.substr(0, std::min(colon, at)), 16)) return authority.substr(0, at);
  const std::string_view password = colon < at ? authority.substr(colon + 1, at - colon - 1) : std::string_view();
  return is_secret("password", password) ? password : std::string_view();
}

// curl's `-u user:password`.
std::string_view password_of_user(std::string_view word) {
  const std::size_t colon = word.find(':');
  const bool credentials = colon != kNowhere && !contains_any(word, {"/", "="});
  return credentials && is_secret("password", word.substr(colon + 1)) ? word.substr(colon + 1) : std::string_view();
}

std::string_view secret_at(std::string_view text, std::size_t at, std::string_view name) {
  const std::string_view rest = text.substr(at + name.size());
  if (const std::size_t length = issued_token_length(text.substr(at, kLongestValue))) return text.substr(at, length);
  if (rest.starts_with("://")) return credentials_in(rest.substr(3));
  if (name == "KEY-----" && text.substr(0, at).ends_with("PRIVATE ")) {
    const std::string_view key = rest.substr(0, kLongestValue);
    return trimmed(key.substr(0, key.find("-----END")), "\r\n\"'");
  }
  if (is_one_of(name, {"-u", "--user"}) && rest.starts_with(' ')) {
    return password_of_user(up_to(trimmed(rest.substr(0, kLongestValue), " \"'"), " \r\n\"'"));
  }
  if (name.size() > kLongestName || secrecy_of(name) == Secrecy::none) return {};
  const std::string_view before = trimmed(text.substr(at - std::min(at, kLongestName), std::min(at, kLongestName)));
  return value_given(name, rest, before.ends_with('(') || before.ends_with(','));
}

Secrets recognised_in(std::string_view text) {
  Secrets secrets;
  for (std::size_t at = 0; at < text.size();) {
    std::size_t end = at;
    while (end < text.size() && is_in_name(text[end])) ++end;
    const std::string_view secret = end > at ? secret_at(text, at, text.substr(at, end - at)) : std::string_view();
    if (!secret.empty()) secrets.push_back(secret);
    at = secret.empty() ? std::max(end, at + 1) : secret.end() - text.begin();
  }
  return secrets;
}

// An argument ends where its word does, whatever it holds, unless the word is a script for a shell.
Secrets recognised_in_argument(std::string_view previous, std::string_view word) {
  const bool after_flag = previous.starts_with('-') && std::ranges::all_of(previous, [](char letter) {
                            return is_in_name(letter) || letter == '.';
                          });
  if (after_flag && !word.starts_with("--") && is_secret(previous, word)) return {word};
  if (previous == "login" && is_secret(previous, word)) return {word};
  if (is_one_of(previous, {"-u", "--user"}) && !password_of_user(word).empty()) return {password_of_user(word)};
  const bool script = previous == "--against" || (after_flag && previous.size() <= 5 && previous.ends_with('c'));
  const std::string_view name = up_to(word, "= ");
  if (!script && word.substr(name.size()).starts_with('=') && is_secret(name, word.substr(name.size() + 1))) {
    return {word.substr(name.size() + 1)};
  }
  return recognised_in(word);
}

class Remembered {
 public:
  static Remembered& instance() {
    static Remembered remembered;
    return remembered;
  }

  void add(const Secrets& secrets) {
    const std::lock_guard lock(mutex_);
    for (const std::string_view secret : secrets) {
      if (secret.size() >= kShortestRemembered) values_.emplace(secret);
    }
  }

  void find_in(std::string_view text, Secrets& secrets) {
    const std::lock_guard lock(mutex_);
    for (const std::string& value : values_) {
      // A password that is a plain word must not take letters out of longer words.
      const bool anywhere = !std::ranges::all_of(value, is_letter) || looks_random(value, kShortestRemembered);
      const bool number = std::ranges::all_of(value, is_digit);
      for (std::size_t at = text.find(value); at != kNowhere; at = text.find(value, at + value.size())) {
        const std::size_t end = at + value.size();
        const bool inside =
            (at > 0 && is_alphanumeric(text[at - 1])) || (end < text.size() && is_alphanumeric(text[end]));
        if (!inside || (anywhere && !number)) secrets.push_back(text.substr(at, value.size()));
      }
    }
  }

 private:
  Remembered() {
    for (char** variable = environ; *variable; ++variable) add(recognised_in_argument("", *variable));
  }

  std::mutex mutex_;
  std::set<std::string, std::less<>> values_;
};

std::string without(Secrets secrets, std::string_view text, bool keep_length) {
  Remembered::instance().find_in(text, secrets);
  std::ranges::sort(secrets, {}, [](std::string_view secret) { return secret.data(); });
  std::string result;
  std::size_t done = 0;
  for (const std::string_view secret : secrets) {
    const std::size_t begin = secret.data() - text.data(), end = std::max(done, begin + secret.size());
    if (begin >= done) result.append(text, done, begin - done).append(keep_length ? "" : kMask);
    if (keep_length) result.resize(end, '*');
    done = end;
  }
  return result.append(text, done);
}

}  // namespace

std::string masked(std::string_view text) { return without(recognised_in(text), text, false); }

std::string blanked(std::string_view text) { return without(recognised_in(text), text, true); }

std::vector<std::string> masked(std::vector<std::string> command) {
  std::string previous;
  for (std::string& word : command) {
    previous = std::exchange(word, without(recognised_in_argument(previous, word), word, false));
  }
  return command;
}

void remember_secrets(const std::vector<std::string>& command) {
  std::string_view previous;
  for (const std::string& word : command) {
    Remembered::instance().add(recognised_in_argument(std::exchange(previous, word), word));
  }
}

std::string MaskedStream::add(std::string_view piece) {
  held_ += piece;
  const std::size_t line_end = piece.find_last_of("\r\n");
  if (line_end == kNowhere) return held_.size() > kLongestHeldLine ? finish() : "";
  const std::size_t length = held_.size() - piece.size() + line_end + 1;
  std::string lines = masked(std::string_view(held_).substr(0, length));
  held_.erase(0, length);
  return lines;
}

std::string MaskedStream::finish() { return masked(std::exchange(held_, {})); }

}  // namespace oomless
