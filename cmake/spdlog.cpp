// The parts of spdlog that attncheck calls, compiled once from its headers for a static build.
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
// The definitions of what those two declare.
#include <spdlog/common-inl.h>
#include <spdlog/details/backtracer-inl.h>
#include <spdlog/details/log_msg-inl.h>
#include <spdlog/details/log_msg_buffer-inl.h>
#include <spdlog/details/os-inl.h>
#include <spdlog/details/periodic_worker-inl.h>
#include <spdlog/details/registry-inl.h>
#include <spdlog/logger-inl.h>
#include <spdlog/pattern_formatter-inl.h>
#include <spdlog/sinks/ansicolor_sink-inl.h>
#include <spdlog/sinks/sink-inl.h>
#include <spdlog/sinks/stdout_color_sinks-inl.h>
#include <spdlog/spdlog-inl.h>

template std::shared_ptr<spdlog::logger> spdlog::stderr_color_mt(const std::string&, color_mode);
