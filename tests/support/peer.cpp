#include "tests/support/peer.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <iostream>

namespace ctxbroker::test {
namespace {

/// One byte, with room for one descriptor.
struct DescriptorMessage {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

std::array<int, 2> socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "socketpair");
  }
  return ends;
}

}  // namespace

Line::~Line() { close(fd_); }

void Line::send_bytes(std::span<const std::byte> bytes) const {
  if (::send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes)) {
    throw std::runtime_error("the other process is gone");
  }
}

bool Line::readable() const {
  pollfd ready{.fd = fd_, .events = POLLIN};
  return poll(&ready, 1, static_cast<int>(std::chrono::milliseconds(kPatience).count())) == 1;
}

void Line::receive_bytes(std::span<std::byte> bytes) const {
  if (!readable() || recv(fd_, bytes.data(), bytes.size(), 0) != std::ssize(bytes)) {
    throw std::runtime_error("the other process is gone or silent");
  }
}

void Line::send_descriptor(int descriptor) const {
  DescriptorMessage message;
  cmsghdr* const control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_len = CMSG_LEN(sizeof descriptor);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(control), &descriptor, sizeof descriptor);
  if (sendmsg(fd_, &message.header, MSG_NOSIGNAL) != 1) {
    throw std::system_error(errno, std::generic_category(), "send a descriptor");
  }
}

int Line::receive_descriptor() const {
  DescriptorMessage message;
  if (!readable() || recvmsg(fd_, &message.header, MSG_CMSG_CLOEXEC) != 1 ||
      message.header.msg_controllen == 0) {
    throw std::runtime_error("the other process sent no descriptor");
  }
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(CMSG_FIRSTHDR(&message.header)), sizeof descriptor);
  return descriptor;
}

Peer::Peer(const std::function<void(const Line&)>& body) : Peer(body, socket_pair()) {}

Peer::Peer(const std::function<void(const Line&)>& body, std::array<int, 2> ends)
    : Line(ends[0]), process_(Process::fork([&] {
        close(ends[0]);
        // The original stays open until exit, so a failure is printed before the line hangs up.
        const Line line(fcntl(ends[1], F_DUPFD_CLOEXEC, 0));
        body(line);
      })) {
  close(ends[1]);
}

Peer::~Peer() {
  if (!ended_) std::cout << "The child printed:\n" << process_.out() << process_.err();
}

void Peer::finish() {
  ended_ = true;
  const Outcome outcome = process_.wait();
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
}

void Peer::kill() {
  ended_ = true;
  process_.signal(SIGKILL);
  const Outcome outcome = process_.wait();
  EXPECT_EQ(outcome.status, 128 + SIGKILL);
  EXPECT_EQ(outcome.out + outcome.err, "");
}

}  // namespace ctxbroker::test
