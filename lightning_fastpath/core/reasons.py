"""Why something runs slower than it might. Decisions look at the code, and only this module makes sentences of it."""

from dataclasses import dataclass, field, replace
from enum import Enum, unique

from lightning_fastpath.core.log import log_swallowed
from lightning_fastpath.errors import original, summarize
from lightning_fastpath.records import Decision


@dataclass(frozen=True)
class Reason:
    code: "Code"
    details: tuple[object, ...] = ()  # for the gaps in the code's sentence. They may be other reasons
    error: BaseException | None = field(default=None, compare=False)
    line: str | None = field(default=None, compare=False)  # of the user's, as FILE:LINE

    @property
    def root(self) -> "Reason":
        """The innermost."""
        return next((each.root for each in self.details if isinstance(each, Reason)), self)

    def at(self, line: str | None) -> "Reason":
        return replace(self, line=line)

    def __str__(self) -> str:
        return self.code.value.format(*self.details)

    def decision(self, path: str, what: str) -> Decision:
        """As a row of the report."""
        return Decision(path, what, str(self))


@unique
class Code(Enum):
    """Call a code with its details to get a Reason."""

    def __call__(self, *details: object) -> Reason:
        errors = (each.error for each in details if isinstance(each, Reason) and each.error is not None)
        return Reason(self, details, next(errors, None))

    def caught(self, error: BaseException, keep: bool = False) -> Reason:
        """Log an exception that is not passed on.

        ``keep`` it only for ``strict=True`` to raise from: its traceback holds a whole pass's tensors.
        """
        reason = Reason(self, (summarize(error),), original(error) if keep else None)
        log_swallowed(reason, error)
        return reason

    # The whole run
    NO_STEP = "no training step has run"
    NO_STEP_IN_PROCESS = "no training step has run in this process"
    SWITCHED_OFF = "it is switched off, by `enabled=False` or FASTPATH=0"
    NO_FABRIC_MODULE = (
        "Fabric shows its callbacks a module only in `setup`. After `setup_module`, give the module to `accelerate`"
    )
    FABRIC_STRATEGY = "under Fabric it works on one device and under DDP, and this is {}"
    RANKS_UNASKED = (
        '`accelerate` cannot tell whether the other ranks use it too. If all do, say so with optimizer="torch"'
    )
    NO_REGION = "the step calls no sub-module with parameters that is free to be changed"
    MODULE_COMPILED = "the user has compiled the whole LightningModule"
    NEMO_CAPTURES = (
        "NeMo captures the whole step itself. Set model.capture_cudagraph_iters=-1 to leave that to FastPath"
    )
    FLAT_PARAMETERS = "FSDP has replaced the parameters, because use_orig_params is False"
    UNSUPPORTED_STRATEGY = "{} is not one of the supported engines: one device, DDP, FSDP and FSDP2"
    TOO_OLD = "it needs {0} {2} or later, and this is {0} {1}"
    MISSING_FEATURE = "{} {} lacks {}"

    # Partitioning
    EXCLUDED = "excluded"
    PRECOMPILED = "the user has compiled it"
    NO_PARAMETERS = "it has no parameters"
    SINGLE_LAYER = "one layer is not worth a region"
    HOLDS_UNTOUCHED = "{} is left untouched, so the other parts run one by one"
    HOLDS_FSDP_UNITS = "FSDP gathers its parts one by one"
    HAS_FIXED_PART = "its sizes vary, and those of {} do not, so its parts run one by one"
    HAS_VARYING_READS = "it reads values on the host that keep changing, so it is split around those reads"
    REPLACED = "it was removed, or replaced too often"

    # Where a region is called
    UNSUPPORTED_DEVICE = "only CUDA devices and CPUs are supported, not {}"
    IN_SAVED_TENSOR_HOOKS = "it is called inside an activation checkpoint or other saved-tensor hooks"
    IN_FUNCTION_TRANSFORM = "it is called inside a function transform"
    IN_TRACER = "it is called under a tracer, a torch function or dispatch mode, or anomaly detection"
    IN_INFERENCE_MODE = "it is called in inference mode"
    GLOBAL_HOOKS = "global module hooks are registered"
    ON_SIDE_STREAM = "it is called on a side stream or inside the user's own CUDA graph"
    DDP_SKIPS_UNUSED = "with skip_all_reduce_unused_params, DDP must find the unused weights in eager's own graph"

    # Why a call cannot be repeated or replaced
    OPAQUE_ARGUMENT = "it takes {}"
    OPAQUE_RESULT = "it returns {}"
    TAKES_TEXT = "it takes text, which changes from batch to batch"
    RETURNS_LEAF = "it returns a new leaf tensor that needs a gradient"
    NO_TENSOR_RESULT = "it returns no tensor"
    ANALYSIS_FAILED = "it could not be inspected ({})"
    MODULE_HOOKS = "{} has backward hooks"
    TENSOR_HOOK = "it registers a hook on a tensor"
    OUTPUT_HOOK = "the step hooks an output that the others may depend on"
    CHANGES_STATE = "it changes {}"
    CHANGES_ARGUMENT = "it changes one of its arguments"
    WRITES_ARGUMENT = "it writes to one of its arguments"
    WRITES_PARAMETER = "it writes to one of its parameters"
    CALLS_OUTSIDE = "it calls {}"
    SYSTEM_RANDOM = "it draws from {}"
    OWN_GENERATOR = "it draws from a generator of its own"
    USES_ITERATOR = "it uses the iterator or file {}"
    LOOSE_PARAMETER = "it holds a parameter a second time, in {}"
    DERIVED_TENSOR = "it reads {}, which autograd has derived from a weight or argument outside the call"
    FOREIGN_PARAMETER = "it uses a trainable tensor that is neither its parameter nor its argument"
    HIGHER_ORDER_OPERATOR = "it uses the higher-order operator {}"
    SPECIAL_TENSORS = "it computes with sparse, nested or subclassed tensors"
    SPARSE_GRADIENTS = "it has sparse gradients"
    COLLECTIVES = "it communicates with other ranks"
    DDP_COUNTS_VISITS = "DDP's static_graph counts on a gradient from each reentrant checkpoint that shares a weight"
    DDP_DELAYS = "it holds the weight whose gradient starts DDP's delayed all-reduce"
    OTHER_DEVICE = "it computes on {}, and the model's device is {}"
    BACKWARD_SIDE_EFFECT = "its custom backward pass has a side effect: {}"
    READS_GRADIENT = "it reads a weight's .grad"
    WRITES_TENSOR = "it writes to a tensor that outlives the step"
    INNER_BACKWARD = "it runs a backward pass of its own"

    # Why a backward pass is recomputed in eager
    DOUBLE_BACKWARD = "the step differentiates it twice, as a gradient penalty does"
    REPEATED_BACKWARD = "the step runs several backward passes through it"
    OTHER_OUTPUTS_USED = "the step runs several backward passes through it, or through other outputs than at first"
    OUTPUT_WATCHED = "the step hooks an output that others depend on, keeps its gradient, or may differentiate by it"
    BACKWARD_STATE_CHANGED = "{} changed between its forward and its backward pass"
    BACKWARD_FAILED = "its backward pass failed ({})"

    # Why a call has no CUDA graph
    NEEDS_CUDA = "they need a CUDA device"
    OTHER_ALLOCATOR = "they need torch's own caching allocator, and this process has {}"
    STALE_GRAPH = (
        "state that no guard can see has changed what it does: {}. It is known to have been right up to step {}, and "
        "replays since then may have used the old state. It runs without a CUDA graph from here on. "
        "Set `cuda_graphs=False` for it to avoid this"
    )
    OTHER_OPERATOR = "it calls {} where it called {}"
    OTHER_ARGUMENTS = "it gives other arguments to {}"
    WAITS_FOR_DEVICE = "it waits for the device in code that is no operator of torch's"
    VALUES_VARY = "it reads values on the host, as .item() does, and they keep changing"
    OTHER_VALUES = "the host has read other values than when the graph was captured"
    NEEDS_ANALYSIS = "a size or path is due for a graph of its own"
    CAPTURE_FAILED = "capture failed: {}"
    LATER_CAPTURE_FAILED = "a later capture failed ({})"
    RESEEDS = "it seeds the random state"
    RNN_DROPOUT = "cuDNN draws an RNN's dropout from a state of its own, which cannot be rewound"
    UNGUARDED_TENSOR = "it reads a tensor by a route that cannot be guarded"
    FILLS_CACHE = "it keeps putting new tensors into a `functools` cache"
    LARGE_ARRAY = "it reads the array {}, which is too large to guard"
    LARGE_CONTAINER = "it reads {}, which is too large to guard"
    SHARDED = "it would keep a whole copy of the weights that FSDP has sharded"
    HOST_STATE = "it trains or updates a tensor on the host"
    SHAPES_SELDOM_RECUR = "its input sizes or Python attributes keep changing, and seldom come back"
    PADDING_WOULD_GAIN = (
        "its input sizes keep changing, and seldom come back. Padding {} to a multiple of {} would add {:.0%} to its "
        "inputs, and a graph takes {:.3g} ms for a call that takes {:.3g} ms without"
    )
    NO_ROOM_FOR_SHAPES = "the device has no room for graphs beside the calls of new sizes"
    SHAPE_WARM_UP_FAILED = "a size could not be warmed up ({})"
    COSTLY_COPIES = "copying its inputs and outputs would take longer than launching its operators"
    NO_FREE_GRAPH = "no graph was free, and no more could be captured"

    # How a program differs from eager
    VALUES_DIFFER = "{} differs from eager's by {:.1e}, where rounding explains {:.1e}"
    SCALE_DIFFERS = "{} is scaled by {:.0%} against eager's, where rounding explains {:.0%}"
    FORM_DIFFERS = "{} is {}, but {} in eager"
    MISSING_TENSOR = "{} is missing"
    EXTRA_TENSOR = "{} is present, but not in eager"
    OTHER_STRUCTURE = "it returns another structure than eager"
    OTHER_RANDOM_NUMBERS = "it draws other random numbers than eager"
    RUN_CHANGED_STATE = "running it changed {}"

    # Why a verification is inconclusive
    TOO_NOISY = "{} is {:.0%} from eager's, which rounding explains here, but which could hide a fault"
    NOTHING_TO_COMPARE = "{} is zero or overflows on the batch that was checked, which could hide a fault"

    # Preparing and running
    ERROR = "{}"
    REFERENCE_FAILED = "it could not be repeated in eager ({})"
    NOTHING_TRACED = "Dynamo found nothing in it that it could trace"
    REWRITE_DECLINED = "{!s}"  # a rewrite is one file, so the sentence is its own
    CALL_FAILED = "a call failed ({})"
    UNVERIFIED_PATH = "a path that has not been verified runs uncompiled"
    MISPLACED_NOISE = "a new path drew random numbers in another memory layout than eager's"
    OUT_OF_COMPILES = "it has used up its limit of compiles"
    TOO_RARE = "their sizes or settings are too rare to be worth preparing"
    TOO_MANY_KINDS = "it has met {} kinds of call, and runs further kinds in eager"
    NOT_CALLED = "it was not called"
    NOT_YET_PREPARED = "it has not yet been called often enough to be prepared"

    # Why a region stays in eager or in its first tier
    STILL_COMPILING = "its blocks are still being compiled"
    NOT_REPAID = "it would hold training up for about {:.3g} s, and save about {:.3g} s in the {} steps that are left"
    CAPTURE_NOT_REPAID = "the run is too short to prepare it. The host takes {:.3g} ms of a call's {:.3g} ms, so {}"
    SMALL_SHARE = "the regions keep the device busy for {:.0%} of a step, so {}"
    LONG_TRACE = "tracing its {} operators at once would hold a step up for long. `wait_for_compiler=True` allows that"
    WORKER_CRASHED = "a worker process ended or hung while it compiled"
    COMPILED_NO_FASTER = "a call takes {:.2f} ms with compiled code, and {:.2f} ms without"

    # Why an evaluation runs in eager
    FEW_BATCHES = "{:.0f} batches so far, and {:.0f} in a pass, are too few to repay a capture"
    NO_ROOM_TO_EVALUATE = "the device has no room for its graphs beside those of training"
    GRAPH_NO_FASTER = "a graph takes {:.2f} ms and its guards some more, where eager takes {:.2f} ms"
    SELDOM_REPLAYED = "few of its calls fit a graph"

    # What a fallback costs, with its cause
    SPLIT = "it cannot run as one region: {}"
    SOME_CALLS_EAGER = "some calls run in eager: {}"
    UNTOUCHED = "it is left untouched: {}"
    WITHOUT_BACKEND = "{} is not used: {}"
    WITHOUT_REWRITES = "it runs without {}: {}"
    WITHOUT_GRAPH = "it runs without a CUDA graph: {}"

    # The optimizer
    ALREADY_FUSED = "it is fused already"
    UNKNOWN_OPTIMIZER = "only torch's own Adam, AdamW and SGD are fused, and this is {}"
    FUSED_FALSE = "it was made with fused=False"
    DIFFERENTIABLE = "it is differentiable"
    TENSOR_SETTINGS = "its learning rate or a beta is a tensor, or it is differentiable"
    NO_OPTIMIZER_KERNEL = "its weights are sharded or sparse, or of a type for which there is no fused kernel here"
    MIXED_LAYOUTS = "a gradient or moment is laid out differently from its weight"
    LATE_GRADIENT = "a weight got its first gradient later than the others"
    LISTED_TWICE = "it lists a weight twice, and so updates it twice"
    OTHER_RANK = "all ranks must round alike, and another rank cannot use this kernel"
    SAME_ON_ALL_RANKS = "all ranks must round alike, and {}"
    APEX_OPTION = "APEX's kernels do not take {}=True"
    WRONG_UPDATE = "it gave a wrong update"
    PLAN_UNFUSED = "it was found to gain nothing here"

    # The A/B test, the search and plans
    NO_GAIN = "it gains nothing here: with it the step ran at {:.2f}x the speed"
    ENDED_EARLY = "the run has not got that far"
    TEST_NOT_REPAID = "its {} steps in eager would cost about {:.3g} s, and only {} steps are left"
    VERDICT_REUSED = "an earlier run of this model has done it, and its own steps took as long as these"
    STILL_PREPARING = "new kinds of call were still being prepared"
    PLAN_DECIDED = "the plan has decided"
    DETERMINISTIC = "the run is to be deterministic, and a choice by the clock is not"
    NOTHING_APPLIED = "nothing is applied"
    UNEVEN_STEPS = (
        "its steps differ in size, so it has only ruled out a clear loss. `fastpath bench` compares the same batches"
    )
    SEARCH_CHOSE_EAGER = "the search found nothing faster than eager"
    SEARCH_OUT_OF_TIME = "its part of the {:g} s ran out after {} of {} candidates"
    PLAN_CHOSE_EAGER = "the plan leaves it to eager"
    PLAN_OTHER_MODEL = "the model's parameters have changed"
    PLAN_OTHER_HARDWARE = "the hardware has changed: {}"
    PLAN_OTHER_SHAPES = "the shapes have changed: {} took {} and takes {}"
    PLAN_LACKS_REGION = "it has no entry for {}"
