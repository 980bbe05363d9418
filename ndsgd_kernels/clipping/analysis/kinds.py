"""Families of ops, by the names that `Vertex.kind` gives to autograd nodes and taped ops alike."""


def _family(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Kinds that only the tape makes.
INPUT, POINTWISE, READ_REGION, WRITE_REGION = "Input", "Pointwise", "ReadRegion", "WriteRegion"
LEAF = "AccumulateGrad"

# The same elements in the same row-major order.
RESHAPES = _family("""
    View UnsafeView ReshapeAlias Squeeze Unsqueeze Clone Alias ToCopy Detach LiftFresh ToDense
""")
PERMUTES = _family("T Transpose Permute")
PARTS = _family("Slice Select Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes Unbind")
JOINS = _family("Cat Stack")

# Output i is input i. Some of these act on their own, so they must never be probed.
PASS_THROUGH = _family(
    "BackwardHookFunctionBackward RegisterPostBackwardFunctionBackward _DDPSinkBackward"
)

# Element by element, and then perhaps summed.
LOSSES = _family("""
    MseLoss SmoothL1Loss HuberLoss SoftMarginLoss BinaryCrossEntropy BinaryCrossEntropyWithLogits
""")
ELEMENTWISE = LOSSES | _family("""
    Add Sub Rsub Mul Div Neg Abs Pow Sqrt Rsqrt Reciprocal Exp Exp2 Expm1 Log Log2 Log10 Log1P
    Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Tanh Asinh Acosh Atanh Erf Erfc Logit Logaddexp Xlogy
    Floor Ceil Round Trunc Sign Sgn Remainder Fmod Clamp ClampMin ClampMax Maximum Minimum NanToNum
    Relu LeakyRelu PreluKernel RreluWithNoise Elu Celu Gelu Silu Mish Sigmoid LogSigmoid Softplus
    Hardtanh Hardsigmoid Hardswish Hardshrink Softshrink Threshold NativeDropout FusedDropout
    Where MaskedFill Lerp Addcmul Addcdiv Expand CopyBackwards Fill Zero Tril Triu Complex Polar
    Pointwise Copy Bernoulli Normal Poisson Bucketize FloorDivide LogSigmoidForward Lgamma
""")

SOFTMAXES = _family("Softmax LogSoftmax SafeSoftmax")
# Element i of the axis that they work along stays element i, though it draws on the others.
SCANS = SOFTMAXES | _family("Cumsum Cumprod Cummax Cummin Logcumsumexp")
SCATTERS = _family("Scatter ScatterAdd ScatterReduce IndexAdd IndexCopy IndexReduce IndexFill")

# Each index of every other axis is on its own. The value names the saved axis or axes.
ALONG_AXES = dict.fromkeys(
    PARTS
    | JOINS
    | SCANS
    | SCATTERS
    | _family("""
        Glu Sort Topk Gather IndexSelect FftR2C FftC2R FftC2C SliceScatter
        Sum Nansum Mean Prod Max Min Amax Amin Median Var Std VarMean StdMean Logsumexp Norm
        LinalgVectorNorm Argmax Argmin Any All
    """),
    "dim",
) | {"Flip": "dims", "Roll": "dims", "Unfold": "dimension"}

# Each index of axis 0 is on its own in the first operand; any other operand is a weight.
BATCH_FIRST = _family("""
    Convolution NativeGroupNorm Im2Col Col2Im PixelShuffle PixelUnshuffle
    MaxPool2D MaxPool2DWithIndices MaxPool3DWithIndices AdaptiveMaxPool2D AdaptiveMaxPool3D
    AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D
    ReflectionPad1D ReflectionPad2D ReflectionPad3D
    ReplicationPad1D ReplicationPad2D ReplicationPad3D
    UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D UpsampleNearestExact2D
    UpsampleLinear1D UpsampleBilinear2D UpsampleBicubic2D UpsampleTrilinear3D
    UpsampleBilinear2DAa UpsampleBicubic2DAa
    NllLoss NllLoss2D NllLossForward NllLoss2DForward MultiMarginLoss Multinomial
    ChunkedLogProbFunctionBackward HiddenGatesBackward
""")
# The same, in every operand.
ALL_BATCH_FIRST = _family("""
    GridSampler2D GridSampler3D CudnnGridSampler ThnnFusedLstmCell ThnnFusedGruCell
""")

LAYER_NORMS = _family("NativeLayerNorm FusedRmsNorm")
SYNC_BATCH_NORM = "SyncBatchNormBackward"
BATCH_NORMS = _family("NativeBatchNorm CudnnBatchNorm MiopenBatchNorm") | {SYNC_BATCH_NORM}
ATTENTION = _family("""
    ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention
    ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention
    ScaledDotProductFusedAttentionOverrideable
""")

# The saved names of the two factors, which are the last two operands.
MATMULS = {
    "Mm": ("self", "mat2"),
    "Addmm": ("mat1", "mat2"),
    "Bmm": ("self", "mat2"),
    "Baddbmm": ("batch1", "batch2"),
    "Mv": ("self", "vec"),
}
TIME_SCAN, UNPACK = "TimeScanBackward", "UnpackBackward"  # of clipping/recurrent/
DISTANCE_MATRICES = _family("Cdist CdistForward EuclideanDist")
REGION_POOLS = _family("RoiAlign RoiPool PsRoiAlign PsRoiPool")

# They write their second operand over a part of their first.
WRITES = SCATTERS | _family("IndexPut IndexPutImpl MaskedScatter CopySlices") | {WRITE_REGION}

# They move rows by indices or masks, whose values decide who owns the result.
ROUTING = (
    SCATTERS
    | REGION_POOLS
    | _family("""
        Index IndexSelect Gather MaskedSelect IndexPut IndexPutImpl MaskedScatter EmbeddingBag
        EmbeddingBagForwardOnly PackPaddedSequence
    """)
)

# Ops that fit their operand to the data without an edge to show it.
DATA_SHAPED = _family("""
    Embedding EmbeddingBag Index IndexSelect Gather Take MaskedSelect Scatter Expand Repeat
    NllLoss NllLoss2D MultiMarginLoss MultilabelMarginLoss CtcLoss CudnnCtcLoss MiopenCtcLoss
""")
LAYERS = {*MATMULS, *LAYER_NORMS, *BATCH_NORMS, "NativeGroupNorm", "Convolution", "Linear"}
SUMS = _family("Add Sub") | JOINS

# The commonest ops whose result has a shape that those of their differentiable inputs decide.
SHAPED_BY_INPUTS = SOFTMAXES | _family("""
    T Clone ToCopy Alias Add Sub Mul Div Neg Pow Rsqrt Relu Gelu Silu Tanh Sigmoid NativeDropout
    Mm Addmm Bmm NativeLayerNorm NativeGroupNorm FusedRmsNorm
""")

KNOWN = frozenset().union(
    *(RESHAPES, PERMUTES, ELEMENTWISE, ALONG_AXES, BATCH_FIRST, ALL_BATCH_FIRST, LAYERS),
    *(ATTENTION, DISTANCE_MATRICES, ROUTING, (INPUT, READ_REGION, WRITE_REGION, TIME_SCAN, UNPACK)),
    _family("Embedding Repeat ConstantPadNd GroupedMm Trilinear Isin"),
)
