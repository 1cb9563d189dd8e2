// Reference counting, strings and errors on GCC's Objective-C runtime. A dead object is never
// freed, so that a message to it shows.
#include <Foundation/Foundation.h>

#include <cstdlib>
#include <cstring>
#include <vector>

#include "device.h"

// The runtime's header would redefine BOOL and nil.
extern "C" {
id class_createInstance(Class type, size_t extra_bytes);
id object_dispose(id object);
Class object_setClass(id object, Class type);
Class objc_getClass(const char* name);
const char* sel_getName(SEL selector);
extern void* (*__objc_msg_forward2)(id receiver, SEL selector);
}

__attribute__((objc_root_class))
@interface DeadObject {
  Class isa;
}
@end

@implementation DeadObject
@end

// What the compiler turns @autoreleasepool into on this runtime.
@interface NSAutoreleasePool : NSObject {
  size_t objects_before;
}
- (void)drain;
@end

namespace {

thread_local std::vector<id<NSObject>> autoreleased;
thread_local int open_pools = 0;

void* refuse_message(id, SEL selector) {
  fake_mps::breach(std::string("'") + sel_getName(selector) +
                   "' was sent to an object that was released, or has no such method");
}

[[gnu::constructor]] void watch_messages() {
  __objc_msg_forward2 = refuse_message;
}

}  // namespace

@implementation NSObject
+ (instancetype)alloc {
  return class_createInstance(self, 0);
}

+ (instancetype)new {
  return [[self alloc] init];
}

- (instancetype)init {
  return self;
}

- (instancetype)retain {
  __atomic_fetch_add(&extra_references, 1, __ATOMIC_RELAXED);
  return self;
}

- (void)release {
  if (__atomic_fetch_sub(&extra_references, 1, __ATOMIC_ACQ_REL) == 0) [self dealloc];
}

- (instancetype)autorelease {
  if (open_pools == 0) fake_mps::breach("an object was autoreleased with no pool in place");
  autoreleased.push_back(self);
  return self;
}

- (void)dealloc {
  object_setClass(self, objc_getClass("DeadObject"));
}
@end

@implementation NSAutoreleasePool
- (instancetype)init {
  ++open_pools;
  objects_before = autoreleased.size();
  return self;
}

- (void)drain {
  for (; autoreleased.size() > objects_before; autoreleased.pop_back()) {
    [autoreleased.back() release];
  }
  --open_pools;
  object_dispose(self);
}
@end

@implementation NSString
+ (instancetype)stringWithUTF8String:(const char*)text {
  NSString* string = [self new];
  string->characters = strdup(text);
  return [string autorelease];
}

- (const char*)UTF8String {
  return characters;
}

- (void)dealloc {
  std::free(characters);
  [super dealloc];
}
@end

@implementation NSError
+ (NSError*)saying:(const char*)text code:(NSInteger)code {
  NSError* error = [self new];
  error->message = [[NSString stringWithUTF8String:text] retain];
  error->number = code;
  return [error autorelease];
}

- (NSInteger)code {
  return number;
}

- (NSString*)localizedDescription {
  return message;
}

- (void)dealloc {
  [message release];
  [super dealloc];
}
@end
