// The GPU that ctest has allotted to a test, through its resource groups.
#pragma once

namespace attncheck {

// Makes it the only one visible to this process and its children; does nothing where none is
// allotted. Call it before any thread starts. Throws EnvironmentError.
void use_allotted_gpu();

}  // namespace attncheck
