/* An external delegate for LiteRT that takes each chain of NEG operators. Its option `gain` multiplies the result.
 *
 * LiteRT's wheel has no headers, so the types here give only the layout of what is used. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DELEGATE = 51, NEG = 59 };

typedef struct { int size, data[]; } List;
typedef struct { int type; float *data; List *shape; int unused[3]; size_t bytes; void *rest[8]; } Tensor;
typedef struct { List *inputs, *outputs; void *unused[2], *state; } Node;
typedef struct Context Context;
typedef struct {
  void *(*create)(Context *, const char *, size_t);
  void *destroy;
  int (*prepare)(Context *, Node *), (*invoke)(Context *, Node *);
  void *unused;
  int32_t code;
  const char *name;
  int version;
  void *rest[3];
} Kernel;
typedef struct Delegate { float *gain; int (*prepare)(Context *, struct Delegate *); void *rest[5]; } Delegate;
typedef struct { Delegate *delegate; List *nodes; } Partition;
struct Context {
  size_t tensor_count;
  int (*plan)(Context *, List **);
  Tensor *tensors;
  void *self;
  int (*resize)(Context *, Tensor *, List *);
  void *unused[2];
  int (*node)(Context *, int, Node **, Kernel **);
  int (*replace)(Context *, Kernel, const List *, Delegate *);
};

static List *copy(const List *list) {
  size_t bytes = sizeof(int) * (1 + list->size);
  return memcpy(malloc(bytes), list, bytes);
}

static void *create(Context *context, const char *data, size_t size) {
  const Partition *partition = (const Partition *)data;
  float *factor = malloc(sizeof *factor);
  *factor = *partition->delegate->gain * (partition->nodes->size % 2 ? -1 : 1);
  return factor;
}

static int prepare(Context *context, Node *node) {
  Tensor *x = &context->tensors[node->inputs->data[0]], *y = &context->tensors[node->outputs->data[0]];
  return context->resize(context, y, copy(x->shape));
}

static int invoke(Context *context, Node *node) {
  Tensor *x = &context->tensors[node->inputs->data[0]], *y = &context->tensors[node->outputs->data[0]];
  for (size_t at = 0; at < x->bytes / sizeof(float); at++) y->data[at] = x->data[at] * *(float *)node->state;
  return 0;
}

static int take(Context *context, Delegate *delegate) {
  List *plan;
  context->plan(context, &plan);
  List *taken = copy(plan);
  taken->size = 0;
  for (int at = 0; at < plan->size; at++) {
    Node *node;
    Kernel *kernel;
    context->node(context, plan->data[at], &node, &kernel);
    if (kernel->code == NEG) taken->data[taken->size++] = plan->data[at];
  }
  Kernel kernel = {.create = create, .prepare = prepare, .invoke = invoke, .code = DELEGATE, .name = "negate"};
  int status = context->replace(context, kernel, taken, delegate);
  free(taken);
  return status;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void (*report)(const char *)) {
  if ((int)count && strcmp(keys[0], "gain")) {
    report("its only option is gain");
    return NULL;
  }
  Delegate *delegate = calloc(1, sizeof *delegate);
  delegate->prepare = take;
  delegate->gain = malloc(sizeof(float));
  *delegate->gain = (int)count ? atof(values[0]) : 1;
  return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) {
  if (delegate) free(delegate->gain);
  free(delegate);
}
