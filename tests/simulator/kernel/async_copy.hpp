// cp.async. From its start until its own thread has waited for it, any access to a copy's destination is a violation.
#pragma once

namespace sim {

// By the running thread.
void forget_copies();
void require_no_copies();

} // namespace sim
