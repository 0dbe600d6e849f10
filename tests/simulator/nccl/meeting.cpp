#include "tests/simulator/nccl/meeting.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

namespace sim {
namespace {

// Each rank locks one byte of the file. The system unlocks it however the process ends.
flock lock_of(int rank) {
    flock lock = {};
    lock.l_type = F_WRLCK;
    lock.l_start = rank;
    lock.l_len = 1;
    return lock;
}

} // namespace

std::unique_ptr<Meeting> Meeting::join(const std::string &name, int rank, int size, int device) {
    auto meeting = std::make_unique<Meeting>();
    meeting->name = name;
    int file = meeting->file = shm_open(name.c_str(), O_RDWR | O_CREAT, 0600);
    flock lock = lock_of(rank);
    if (file < 0 || ftruncate(file, sizeof(Room)) || fcntl(file, F_SETLK, &lock))
        return nullptr;
    void *memory = mmap(nullptr, sizeof(Room), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED)
        return nullptr;
    meeting->room = static_cast<Room *>(memory);
    Seat &seat = meeting->room->seats[rank];
    seat.device = device;
    seat.size = size;
    if (++meeting->room->arrivals == size)
        shm_unlink(name.c_str());
    seat.process = getpid();
    return meeting;
}

Meeting::~Meeting() {
    shm_unlink(name.c_str());
    if (room)
        munmap(room, sizeof(Room));
    if (file >= 0)
        close(file);
}

bool Meeting::is_gone(int rank) const {
    flock lock = lock_of(rank);
    int process = room->seats[rank].process;
    return process && process != getpid() && fcntl(file, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

} // namespace sim
