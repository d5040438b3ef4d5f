// The plugin's end of a socket to its sidecar. A message is a run of 64-bit numbers and of byte
// strings, each string after its length.
#pragma once

#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

class Channel {
 public:
  // Starts the sidecar, with the other end as its standard input.
  Channel() {
    char* command[] = {getenv("BRIDGE_PYTHON"), getenv("BRIDGE_SIDECAR"), nullptr};
    if (!command[0] || !command[1]) Fail("BRIDGE_PYTHON and BRIDGE_SIDECAR must be set");
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) Fail("no socket");
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    if (posix_spawnp(nullptr, command[0], &actions, nullptr, command, environ)) {
      Fail("the sidecar did not start");
    }
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    socket_ = ends[0];
  }

  void Put(int64_t number) { unsent_.append(reinterpret_cast<char*>(&number), sizeof number); }

  void PutBytes(std::string_view bytes) {
    Put(bytes.size());
    unsent_.append(bytes);
  }

  void PutList(const std::vector<int64_t>& numbers) {
    Put(numbers.size());
    for (int64_t number : numbers) Put(number);
  }

  void Send() {
    for (size_t done = 0; done < unsent_.size();) {
      done += Moved(send(socket_, &unsent_[done], unsent_.size() - done, MSG_NOSIGNAL));
    }
    unsent_.clear();
  }

  int64_t Take() {
    int64_t number;
    Fill(reinterpret_cast<char*>(&number), sizeof number);
    return number;
  }

  std::string TakeBytes() {
    std::string bytes(Take(), '\0');
    Fill(bytes.data(), bytes.size());
    return bytes;
  }

  std::vector<int64_t> TakeList() {
    std::vector<int64_t> numbers(Take());
    for (int64_t& number : numbers) number = Take();
    return numbers;
  }

 private:
  void Fill(char* into, size_t size) {
    for (size_t done = 0; done < size;) done += Moved(read(socket_, into + done, size - done));
  }

  // A signal that the training script catches interrupts the call, which is then repeated.
  static size_t Moved(ssize_t result) {
    if (result < 0 && errno == EINTR) return 0;
    if (result <= 0) Fail("the sidecar has ended");
    return result;
  }

  [[noreturn]] static void Fail(const char* why) {
    fprintf(stderr, "bridge: %s\n", why);
    _exit(70);
  }

  int socket_;
  std::string unsent_;
};
