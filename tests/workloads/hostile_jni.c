/* Redefinition of a class, and a thread that attaches itself, for Hostile.java. */
#include <jvmti.h>
#include <pthread.h>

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
