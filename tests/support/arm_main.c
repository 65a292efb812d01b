/* Runs a kernel once: arm_main BATCH INPUTS SIZE..., with the buffers on stdin and stdout. */
#include <stdio.h>
#include <stdlib.h>

void kernel(void **buffers, long batch);

int main(int argc, char **argv) {
  int inputs = atoi(argv[2]), count = argc - 3;
  void *buffers[count];
  for (int i = 0; i < count; i++) {
    size_t size = atol(argv[3 + i]);
    buffers[i] = malloc(size);
    if (i < inputs && fread(buffers[i], 1, size, stdin) != size) return 1;
  }
  kernel(buffers, atol(argv[1]));
  for (int i = inputs; i < count; i++) fwrite(buffers[i], 1, atol(argv[3 + i]), stdout);
  return 0;
}
