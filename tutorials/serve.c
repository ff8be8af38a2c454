// Serves the network that standalone.py exports. It reads up to 16 rows of 32 numbers, and prints
// each row's 10 probabilities.
//
//     cc serve.c -I. ./classifier.so -o serve && ./serve < rows.txt

#include <stdio.h>

#include "classifier.h"

enum { MOST_ROWS = 64, FEATURES = 32, CLASSES = 10 };
static _Alignas(64) float rows[MOST_ROWS * FEATURES], scores[MOST_ROWS * CLASSES];

int main(void) {
    int count = 0;
    while (count < MOST_ROWS * FEATURES && scanf("%f", &rows[count]) == 1) count++;

    harl_classifier *network;
    harl_tensor input = {rows, 2, {count / FEATURES, FEATURES}}, output = {scores, 0, {0}};
    int status = harl_classifier_create(&network, 0);
    if (status == HARL_OK) status = harl_classifier_shapes(&input, &output);
    if (status == HARL_OK) status = harl_classifier_run(network, &input, &output);
    harl_classifier_free(network);
    if (status != HARL_OK) {
        fprintf(stderr, "%s\n", harl_classifier_last_error());
        return status;
    }

    for (int n = 0; n < output.shape[0] * CLASSES; n++)
        printf("%.9g%c", scores[n], (n + 1) % CLASSES ? ' ' : '\n');
    return 0;
}
