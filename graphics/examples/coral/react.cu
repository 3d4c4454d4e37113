// Gray and Scott's reaction of two chemicals, x and y, on a grid whose edges wrap around.

extern "C" __global__ void react(const float2 *from, float2 *to, unsigned width, unsigned height) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x, column = i % width, row = i / width;
    if (row >= height) return;
    float2 own = from[i], spread = {-own.x, -own.y};
    for (int down = -1; down <= 1; down++)
        for (int right = -1; right <= 1; right++) {
            float2 other = from[(row + height + down) % height * width + (column + width + right) % width];
            float weight = down && right ? 0.05f : down || right ? 0.2f : 0.0f;
            spread.x += weight * other.x;
            spread.y += weight * other.y;
        }
    // Spots grow on the left, and stripes on the right.
    float across = (float)column / width;
    float feed = 0.030f + 0.025f * across, kill = 0.062f, reaction = own.x * own.y * own.y;
    to[i] = {own.x + spread.x - reaction + feed * (1 - own.x), own.y + 0.5f * spread.y + reaction - (feed + kill) * own.y};
}
