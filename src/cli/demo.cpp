#include <fmt/format.h>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "cli/check.h"

namespace oomless::cli {
namespace {

// The environment that oomless is installed in, if it is one.
std::string nearest_python() {
  const std::filesystem::path sibling = parts_folder().parent_path().parent_path() / "bin/python3";
  return std::filesystem::exists(sibling) ? sibling.string() : "python3";
}

int demo(const std::string& python) {
  CheckOptions options;
  options.run.gpu = "rtx3060";
  options.run.command = {python.empty() ? nearest_python() : python, parts_folder() / "examples/diffusion_unet.py"};
  write_file("-", fmt::format("$ oomless check {}-- {}\n\n", options.run.as_typed(), shell_words(options.run.command)));
  check(options);
  return kYes;
}

const Registration kRegistration(90, "demo", "Try it on a small diffusion UNet that does not fit its card",
                                 [](CommandLine& line) -> Action {
                                   auto python = std::make_shared<std::string>();
                                   line.option("--python", "PATH", *python, "A Python that has a CUDA build of torch");
                                   return [python] { return demo(*python); };
                                 });

}  // namespace
}  // namespace oomless::cli
