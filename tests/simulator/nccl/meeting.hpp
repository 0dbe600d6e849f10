// The shared memory in which the processes of one communicator meet. Its name is removed once all have it open.
#pragma once

#include <atomic>
#include <memory>
#include <string>

namespace sim {

constexpr int MOST_RANKS = 32;
constexpr size_t LETTER_BYTES = 128 << 10;

// What all ranks must agree on, for one collective.
struct Signature {
    char text[160];
};

// One rank's part, which only it writes. Two of each message suffice, as no rank gets two turns ahead of another.
struct Seat {
    std::atomic<int> process; // set last
    int device, size;
    std::atomic<bool> finalized;
    std::atomic<uint64_t> splits, letters;
    std::atomic<uint64_t> begun_with[MOST_RANKS]; // collectives with that rank, on any communicator
    struct {
        int color, key;
    } split[2];
    struct {
        Signature signature;
        alignas(16) char bytes[LETTER_BYTES];
    } letter[2];
};

struct Room {
    std::atomic<int> arrivals;
    std::atomic<bool> out_of_step; // after a stall, `begun_with` means nothing
    Seat seats[MOST_RANKS];
};

class Meeting {
  public:
    // Null if the memory cannot be had, or the seat is taken.
    static std::unique_ptr<Meeting> join(const std::string &name, int rank, int size, int device);
    ~Meeting();

    // Whether a rank that was here has left, or its process has ended.
    bool is_gone(int rank) const;

    std::string name;
    Room *room = nullptr;

  private:
    int file = -1;
};

} // namespace sim
