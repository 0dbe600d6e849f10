// table[slots[r]] = rows[r], a warp for each row, PACKET bytes at a time. After bad data, a step writes nothing.

enum Slot { SLOTS, ROWS, TABLE };

constexpr int THREADS = BLOCK * WARP;

DEVICE void store_rows(Frame f) {
    const Index row = (Index)blockIdx.x * BLOCK + warp_index();
    if (row >= (COUNT) || f.args.control->fault)
        return;
    char *to = f[TABLE] + ((const int *)f[SLOTS])[row] * ROW_BYTES;
    for (Index at = lane_index() * PACKET; at < ROW_BYTES; at += WARP * PACKET) {
        Packet<PACKET> packet;
        packet.read(f[ROWS] + row * ROW_BYTES + at);
        packet.write(to + at);
    }
}
