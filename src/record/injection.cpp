// Launch scripts often set PYTHONPATH outright. This library is loaded before Python reads the variable, and puts the
// agent's folder back in front.
#include <cstdlib>
#include <string>

namespace oomless::record {
namespace {

__attribute__((constructor)) void keep_the_agent_first() {
  const char* agent = std::getenv("OOMLESS_INJECT");
  if (!agent) return;
  const char* set = std::getenv("PYTHONPATH");
  const std::string path = set ? set : "";
  if (!path.starts_with(agent)) ::setenv("PYTHONPATH", (path.empty() ? agent : agent + (":" + path)).c_str(), 1);
}

}  // namespace
}  // namespace oomless::record
