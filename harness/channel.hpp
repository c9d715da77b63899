// The line between the runner and a worker: JSON messages and shared memory over a Unix socket.
// docs/architecture.md gives the protocol.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

namespace attncheck::inline harness {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  // Throws EnvironmentError for -1, naming the call that gave it.
  Fd(int fd, const char* call);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();
  [[nodiscard]] int get() const { return fd_; }

 private:
  int fd_ = -1;
};

// A shared mapping of a whole file. Only the pages that are touched take memory.
class Mapping {
 public:
  Mapping(const Fd& file, int64_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();
  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  std::byte* data_;
  int64_t bytes_;
};

struct Message {
  enum class Status { received, closed, timed_out };
  Status status = Status::received;
  std::string text;
  Fd attachment;
};

class Channel {
 public:
  Channel() = default;
  explicit Channel(Fd socket) : socket_(std::move(socket)) {}

  // One line. If the other end is gone, the next `receive` says so.
  void send(const std::string& text, int attachment = -1);
  // A negative time waits for ever.
  Message receive(double seconds = -1);
  void close_output();
  [[nodiscard]] int socket() const { return socket_.get(); }

 private:
  Fd socket_;
  std::string pending_;
};

}  // namespace attncheck::inline harness
