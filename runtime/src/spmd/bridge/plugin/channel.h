// The plugin's end of the socket to its sidecar. A message is a run of 64-bit numbers and of byte
// strings, each string after its length.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

class Channel {
 public:
  // Thrown once the sidecar has ended.
  struct Closed {};

  explicit Channel(int socket) : socket_(socket) {}

  void Put(int64_t number) { unsent_.append(reinterpret_cast<char*>(&number), sizeof number); }

  void PutBytes(std::string_view bytes) {
    Put(bytes.size());
    if (bytes.size() < kWorthNoCopy) {
      unsent_.append(bytes);
    } else {
      Send();
      Write(bytes);
    }
  }

  void PutList(const std::vector<int64_t>& numbers) {
    Put(numbers.size());
    for (int64_t number : numbers) Put(number);
  }

  void Send() {
    std::string message;
    message.swap(unsent_);
    Write(message);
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
  static constexpr size_t kWorthNoCopy = 1 << 16;

  void Write(std::string_view bytes) {
    while (!bytes.empty()) {
      bytes.remove_prefix(Moved(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL)));
    }
  }

  void Fill(char* into, size_t size) {
    for (size_t done = 0; done < size;) done += Moved(read(socket_, into + done, size - done));
  }

  // A signal that the training script catches interrupts the call, which is then repeated.
  static size_t Moved(ssize_t result) {
    if (result < 0 && errno == EINTR) return 0;
    if (result <= 0) throw Closed();
    return result;
  }

  int socket_;
  std::string unsent_;
};
