// Lets a plan be unloaded. AOTInductor keeps its last error in a thread_local string, and the system
// never unmaps a library while a thread has one of its destructors pending. The device thread
// never ends, so inside a plan, and nowhere else, that destructor is not registered.
extern "C" __attribute__((visibility("hidden"))) int __cxa_thread_atexit(void (*)(void*), void*,
                                                                         void*) {
  return 0;
}
