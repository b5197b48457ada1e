// What the gateway answers. Below its address:
//   /hub/PATH    the Hugging Face Hub, read-only
//   /fetch/URL   a download that the agent routes here, such as torch.hub's
//   /note        a sentence from the agent for the report
// A request with the header x-oomless-outline may be answered with that header, holding the file's size, and the
// file's outline as a series of "OFFSET SIZE\n" and that many bytes.
#pragma once

#include <mutex>
#include <set>

#include "base/units.h"
#include "hub/client.h"

namespace oomless::hub {

class LookUps {
 public:
  LookUps(std::string own_address, std::string hub) : own_address_(std::move(own_address)), hub_(std::move(hub)) {}

  // `request.url` is what follows the gateway's address.
  void answer(Request request, int socket);
  void cancel() { client_.cancel(); }
  [[nodiscard]] std::vector<std::string> remarks() const;

 private:
  void relay(const Request& request, int socket);
  bool send_outline(const Request& request, int socket);
  void note(std::string sentence);

  const std::string own_address_, hub_;
  Client client_;
  mutable std::mutex lock_;
  std::set<std::string> notes_;
  Bytes spared_ = 0;
};

}  // namespace oomless::hub
