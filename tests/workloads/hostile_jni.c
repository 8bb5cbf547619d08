/* Redefinition of a class, a thread that attaches itself, forks and late libraries, for Hostile.java. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <jvmti.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static JavaVM *vm;
static jvmtiEnv *jvmti;

JNIEXPORT jint JNICALL JNI_OnLoad(JavaVM *loaded, void *reserved) {
    jvmtiCapabilities wanted = {.can_redefine_classes = 1};
    vm = loaded;
    (*vm)->GetEnv(vm, (void **)&jvmti, JVMTI_VERSION_1_0);
    (*jvmti)->AddCapabilities(jvmti, &wanted);
    return JNI_VERSION_1_6;
}

JNIEXPORT void JNICALL Java_Hostile_redefine(JNIEnv *env, jclass hostile, jclass old, jbyteArray array) {
    jbyte *bytes = (*env)->GetByteArrayElements(env, array, 0);
    jvmtiClassDefinition definition = {old, (*env)->GetArrayLength(env, array), (unsigned char *)bytes};
    (*jvmti)->RedefineClasses(jvmti, 1, &definition);
    (*env)->ReleaseByteArrayElements(env, array, bytes, JNI_ABORT);
}

static void *run(void *body) {
    JNIEnv *env;
    if ((*vm)->AttachCurrentThreadAsDaemon(vm, (void **)&env, 0) != JNI_OK) return 0;
    (*env)->CallVoidMethod(env, body, (*env)->GetMethodID(env, (*env)->GetObjectClass(env, body), "run", "()V"));
    (*vm)->DetachCurrentThread(vm);
    return 0;
}

JNIEXPORT void JNICALL Java_Hostile_runAttachedThread(JNIEnv *env, jclass hostile, jobject body) {
    pthread_t thread;
    jobject shared = (*env)->NewGlobalRef(env, body);
    if (pthread_create(&thread, 0, run, shared) == 0) pthread_join(thread, 0);
    (*env)->DeleteGlobalRef(env, shared);
}

JNIEXPORT void JNICALL Java_Hostile_loadAndAllocate(JNIEnv *env, jclass hostile, jstring file) {
    const char *path = (*env)->GetStringUTFChars(env, file, 0);
    void *library = dlopen(path, RTLD_LAZY);
    void *(*allocate)(size_t) = dlsym(library, "lateAllocate");
    void (*release)(void *) = dlsym(library, "lateFree");
    for (int size = 1; size < 1 << 20; size *= 3) {
        free(allocate(size));
        release(realloc(malloc(size), 2 * size));
    }
    dlclose(library);
    (*env)->ReleaseStringUTFChars(env, file, path);
}

JNIEXPORT void JNICALL Java_Hostile_forkAndAllocate(JNIEnv *env, jclass hostile) {
    void *volatile block = malloc(1 << 20);
    pid_t child = fork();
    free(block);
    if (child == 0) {
        for (int i = 0; i < 20; i++) free(block = malloc(1 << 20));
        _exit(0);
    }
    int status = 0;
    if (child > 0 && (waitpid(child, &status, 0) < 0 || status != 0)) abort();
}

JNIEXPORT jboolean JNICALL Java_Hostile_isHooked(JNIEnv *env, jclass hostile) {
    Dl_info info;
    void *volatile function = malloc;
    return dladdr(function, &info) && strstr(info.dli_fname, "libstackweave_agent");
}
