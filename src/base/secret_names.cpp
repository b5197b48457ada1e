#include "base/secret_names.h"

#include <array>
#include <string>
#include <vector>

#include "base/strings.h"

namespace oomless {
namespace {

constexpr bool is_upper(char letter) { return letter >= 'A' && letter <= 'Z'; }
constexpr bool is_lower(char letter) { return letter >= 'a' && letter <= 'z'; }
std::string lowered(std::string_view text) {
  std::string result(text);
  for (char& letter : result) letter = is_upper(letter) ? static_cast<char>(letter | 0x20) : letter;
  return result;
}

// "--hub-token", "HUB_TOKEN_2" and "hubToken" all give {"hub", "token"}.
std::vector<std::string> words_of(std::string_view name) {
  std::vector<std::string> words;
  for (std::size_t begin = 0, end = 0; begin < name.size(); begin = std::max(end, begin + 1)) {
    for (end = begin; end < name.size() && is_letter(name[end]); ++end) {
      if (end > begin && is_upper(name[end]) && is_lower(name[end - 1])) break;
    }
    if (end > begin) words.push_back(lowered(name.substr(begin, end - begin)));
  }
  return words;
}

bool is_setting(std::string_view name) { return name.starts_with('-') || std::ranges::none_of(name, is_lower); }

bool qualifies_a_credential(std::string_view word) {
  return is_one_of(word,
                   {"access", "account", "anthropic", "api",     "auth",   "aws",      "azure",      "bearer",
                    "bot",    "civitai", "comet",     "db",      "deploy", "discord",  "encryption", "face",
                    "gh",     "github",  "gitlab",    "hf",      "hub",    "kaggle",   "license",    "huggingface",
                    "login",  "mlflow",  "neptune",   "oauth",   "openai", "private",  "refresh",    "secret",
                    "sas",    "session", "slack",     "swanlab", "wandb",  "telegram", "tracking",   "subscription"});
}

bool qualifies_a_vocabulary_entry(std::string_view word) {
  return is_one_of(word, {"audio", "blank", "bos",    "class", "cls",   "concept", "end",     "eod",      "eos",
                          "eot",   "first", "image",  "img",   "init",  "last",    "mask",    "instance", "initializer",
                          "max",   "min",   "new",    "next",  "num",   "pad",     "padding", "modifier", "placeholder",
                          "per",   "sep",   "sos",    "start", "stop",  "special", "subject", "text",     "trigger",
                          "unk",   "video", "unique", "rare",  "prompt"});
}

bool is_reference(std::string_view value) {
  const auto in_variable = [](char letter) { return is_upper(letter) || is_digit(letter) || letter == '_'; };
  return value.starts_with("${") || value.starts_with("$(") || value.starts_with('`') ||
         (value.starts_with('$') && std::ranges::all_of(value.substr(1), in_variable)) ||
         (value.starts_with('{') && value.ends_with('}') && !contains(value, ":"));
}

bool is_path(std::string_view value) {
  return value.starts_with("./") || value.starts_with("../") || value.starts_with("~/") ||
         (value.starts_with('/') && contains(value, "."));
}

}  // namespace

Secrecy secrecy_of(std::string_view name) {
  const std::vector<std::string> words = words_of(name);
  if (words.empty()) return Secrecy::none;
  const std::string_view last = words.back(), before = words.size() > 1 ? words[words.size() - 2] : std::string_view();
  for (const char* ending : {"password", "passwd", "passphrase", "secret", "apikey", "accesskey", "secretkey",
                             "apitoken", "authtoken", "accesstoken", "hftoken"}) {
    if (last.ends_with(ending)) return Secrecy::certain;
  }
  if (is_one_of(last, {"authorization", "cookie", "credential", "credentials"})) return Secrecy::certain;
  if (last == "pwd") return name == "PWD" ? Secrecy::none : Secrecy::certain;
  if (!is_one_of(last, {"token", "key", "pass", "pat", "auth", "login", "sig", "signature", "bearer"})) {
    return Secrecy::none;
  }
  if (is_one_of(last, {"token", "key", "pass", "pat"}) && qualifies_a_credential(before)) return Secrecy::certain;
  if (last == "token" && qualifies_a_vocabulary_entry(before)) return Secrecy::none;
  return last == "token" && is_setting(name) ? Secrecy::certain : Secrecy::possible;
}

bool is_secret(std::string_view name, std::string_view value) {
  const Secrecy secrecy = secrecy_of(name);
  if (secrecy == Secrecy::none || value.find_first_not_of("* ") == std::string_view::npos) return false;
  if (is_reference(value) || is_path(value)) return false;
  if (is_one_of(lowered(value), {"true", "false", "none", "null", "yes", "no", "on", "off", "0", "1"})) return false;
  if (secrecy == Secrecy::certain) {
    const bool token_id = lowered(name).ends_with("token") && value.size() <= 6 && std::ranges::all_of(value, is_digit);
    return !token_id;
  }
  // `token`, `--key` and `SERVICE_KEY` are likelier to be secrets than `key` and `--checkpoint_key`.
  const std::vector<std::string> words = words_of(name);
  const bool likely = words.back() == "token" || (is_setting(name) && (!name.starts_with('-') || words.size() == 1));
  return !contains(value, " ") && looks_random(value, likely ? 8 : 12);
}

bool looks_random(std::string_view value, std::size_t length) {
  for (std::size_t begin = 0, end = 0; begin < value.size(); begin = end + 1) {
    for (end = begin; end < value.size() && is_alphanumeric(value[end]);) ++end;
    const std::string_view run = value.substr(begin, end - begin);
    if (run.size() < length || std::ranges::none_of(run, is_letter)) continue;
    const auto capitals = static_cast<std::size_t>(std::ranges::count_if(run, is_upper));
    if (std::ranges::any_of(run, is_digit) || (4 * capitals > run.size() && capitals < run.size())) return true;
  }
  return false;
}

std::size_t issued_token_length(std::string_view text) {
  struct Issuer {
    std::string_view prefix, punctuation;
    std::size_t shortest;
  };
  static constexpr std::array<Issuer, 19> kIssuers{{{"hf_", "", 20},
                                                    {"api_org_", "", 20},
                                                    {"wandb_v1_", "_-", 20},
                                                    {"ghp_", "", 20},
                                                    {"gho_", "", 20},
                                                    {"ghs_", "", 20},
                                                    {"ghu_", "", 20},
                                                    {"github_pat_", "_", 20},
                                                    {"glpat-", "_-", 20},
                                                    {"sk-", "_-", 20},
                                                    {"xoxb-", "-", 20},
                                                    {"xoxp-", "-", 20},
                                                    {"AKIA", "", 16},
                                                    {"ASIA", "", 16},
                                                    {"AIza", "_-", 30},
                                                    {"ya29.", "_-.", 20},
                                                    {"eyJ", "_-.=", 30},  // a JSON web token
                                                    {"hooks.slack.com/services/", "/", 20},
                                                    {"discord.com/api/webhooks/", "/_-", 20}}};
  for (const auto& [prefix, punctuation, shortest] : kIssuers) {
    if (!text.starts_with(prefix)) continue;
    std::size_t end = prefix.size();
    while (end < text.size() && (is_alphanumeric(text[end]) || punctuation.find(text[end]) != std::string_view::npos)) {
      ++end;
    }
    const std::string_view body = text.substr(prefix.size(), end - prefix.size());
    if (body.size() >= shortest && (punctuation.empty() || looks_random(body, 8))) return end;
  }
  return 0;
}

}  // namespace oomless
