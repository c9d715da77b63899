// JSON lines and file descriptors over a Unix socket.
#include "harness/channel.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "fixtures/errors.hpp"

namespace attncheck::inline harness {
namespace {

struct Packet {
  iovec bytes;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &bytes,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

}  // namespace

Fd::Fd(int fd, const char* call) : fd_(fd) {
  if (fd < 0) throw EnvironmentError(fmt::format("{}: {}", call, std::strerror(errno)));
}

Fd::~Fd() {
  if (fd_ >= 0) close(fd_);
}

Mapping::Mapping(const Fd& file, int64_t bytes) : bytes_(bytes) {
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file.get(), 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<std::byte*>(data);
}

Mapping::~Mapping() { munmap(data_, bytes_); }

void Channel::send(const std::string& text, int attachment) {
  std::string line = text + "\n";
  for (size_t sent = 0; sent < line.size();) {
    Packet packet{.bytes = {.iov_base = line.data() + sent, .iov_len = line.size() - sent}};
    if (attachment >= 0 && sent == 0) {
      cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
      *rights = {
          .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
      std::memcpy(CMSG_DATA(rights), &attachment, sizeof(int));
    } else {
      packet.header.msg_controllen = 0;
    }
    const ssize_t count = TEMP_FAILURE_RETRY(sendmsg(socket(), &packet.header, MSG_NOSIGNAL));
    if (count < 0) return;
    sent += count;
  }
}

Message Channel::receive(double seconds) {
  Message message;
  while (pending_.find('\n') == std::string::npos) {
    pollfd ready{.fd = socket(), .events = POLLIN};
    const int milliseconds = seconds < 0 ? -1 : int(std::min(seconds * 1000, 2e9));
    if (TEMP_FAILURE_RETRY(poll(&ready, 1, milliseconds)) == 0) {
      return {.status = Message::Status::timed_out};
    }
    std::array<char, 16384> buffer;
    Packet packet{.bytes = {.iov_base = buffer.data(), .iov_len = buffer.size()}};
    const ssize_t count = TEMP_FAILURE_RETRY(recvmsg(socket(), &packet.header, MSG_CMSG_CLOEXEC));
    if (count <= 0) return {.status = Message::Status::closed};
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) {
      int attachment = -1;
      std::memcpy(&attachment, CMSG_DATA(rights), sizeof(int));
      message.attachment = Fd(attachment, "recvmsg");
    }
    pending_.append(buffer.data(), count);
  }
  const size_t end = pending_.find('\n');
  message.text = pending_.substr(0, end);
  pending_.erase(0, end + 1);
  return message;
}

void Channel::close_output() { shutdown(socket(), SHUT_WR); }

}  // namespace attncheck::inline harness
