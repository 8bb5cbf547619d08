/* The native part of Shop.java. It is built without frame pointers, as most libraries are. */
#include <jni.h>
#include <stdio.h>

__attribute__((noinline)) static unsigned long checksum(const char *text) {
    unsigned long sum = 0;
    for (int round = 0; round < 4; round++)
        for (const char *at = text; *at; at++) sum = sum * 31 + (unsigned char)*at;
    return sum;
}

JNIEXPORT jlong JNICALL Java_Shop_printReceipt(JNIEnv *env, jclass shop, jint items) {
    char line[64];
    unsigned long sum = 0;
    for (jint item = 0; item < items; item++) {
        snprintf(line, sizeof line, "item %d costs %d", item, item * 7);
        sum += checksum(line);
    }
    return (jlong)sum;
}
