// Native threads that still want the GIL when Python shuts down.
#pragma once

namespace oomless::record {

// Python ends such a thread with pthread_exit, which aborts the process if it unwinds through a destructor. Autograd's
// thread frees its task after backward() has returned, so a script that ends with backward() would sometimes get no
// verdict: https://github.com/pytorch/pytorch/issues/38228. From this call on, such a thread waits for the process to
// end.
void park_late_threads();

}  // namespace oomless::record
