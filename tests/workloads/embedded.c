/* embedded LIBJVM CLASSPATH CLASS CASE SECONDS: runs a class on the process's first thread, which has a small
   alternate signal stack, as in a Rust program that embeds a JVM. */
#include <dlfcn.h>
#include <jni.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>

int main(int count, char **arguments) {
    enum { GUARD = 65536, SIZE = 8192 };
    char *memory = mmap(0, GUARD + SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(memory, GUARD, PROT_NONE);
    sigaltstack(&(stack_t){.ss_sp = memory + GUARD, .ss_size = SIZE}, 0);

    char path[4096];
    snprintf(path, sizeof path, "-Djava.class.path=%s", arguments[2]);
    JavaVMOption options[] = {{path}, {"-XX:-UsePerfData"}};
    JavaVMInitArgs settings = {JNI_VERSION_1_6, 2, options};
    jint (*create)(JavaVM **, JNIEnv **, void *) = dlsym(dlopen(arguments[1], RTLD_NOW), "JNI_CreateJavaVM");
    JavaVM *vm;
    JNIEnv *env;
    if (!create || create(&vm, &env, &settings) != JNI_OK) return 1;

    jstring name = (*env)->NewStringUTF(env, arguments[4]);
    jobjectArray words = (*env)->NewObjectArray(env, 2, (*env)->GetObjectClass(env, name), name);
    (*env)->SetObjectArrayElement(env, words, 1, (*env)->NewStringUTF(env, arguments[5]));
    jclass class = (*env)->FindClass(env, arguments[3]);
    (*env)->CallStaticVoidMethod(env, class, (*env)->GetStaticMethodID(env, class, "main", "([Ljava/lang/String;)V"), words);
    return (*vm)->DestroyJavaVM(vm);
}
