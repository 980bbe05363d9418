"""Families of autograd nodes, by the names that `Vertex.kind` gives."""


def _family(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The same elements in the same row-major order.
RESHAPES = _family("View UnsafeView ReshapeAlias Squeeze Unsqueeze Clone Alias ToCopy")
PERMUTES = _family("T Transpose Permute")
PARTS = _family("Slice Select Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes Unbind")

# Output i is input i. Some of these act on their own, so they must never be probed.
PASS_THROUGH = _family(
    "BackwardHookFunctionBackward RegisterPostBackwardFunctionBackward _DDPSinkBackward"
)

ELEMENTWISE = _family("""
    Add Sub Rsub Mul Div Neg Abs Pow Sqrt Rsqrt Reciprocal Exp Exp2 Expm1 Log Log2 Log10 Log1P
    Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Tanh Asinh Acosh Atanh Erf Erfc Logit Logaddexp Xlogy
    Floor Ceil Round Trunc Sign Sgn Remainder Fmod Clamp ClampMin ClampMax Maximum Minimum NanToNum
    Relu LeakyRelu PreluKernel RreluWithNoise Elu Celu Gelu Silu Mish Sigmoid LogSigmoid Softplus
    Hardtanh Hardsigmoid Hardswish Hardshrink Softshrink Threshold NativeDropout FusedDropout
    Where MaskedFill Lerp Addcmul Addcdiv Expand CopyBackwards Fill Zero Tril Triu Complex Polar
""")

# Each index of every other axis is on its own. The value names the saved axis or axes.
ALONG_AXES = dict.fromkeys(
    PARTS
    | _family("""
        Cat Stack Unfold Softmax LogSoftmax SafeSoftmax Glu Cumsum Cumprod Cummax Cummin
        Logcumsumexp Sort Topk Gather IndexSelect IndexAdd IndexCopy Scatter ScatterAdd
        Sum Mean Prod Max Min Amax Amin Median Var Std VarMean StdMean Logsumexp Norm
        LinalgVectorNorm FftR2C FftC2R FftC2C
    """),
    "dim",
) | {"Flip": "dims", "Roll": "dims", "Unfold": "dimension"}

# Each index of axis 0 is on its own in the first operand; any other operand is a weight.
BATCH_FIRST = _family("""
    Convolution NativeGroupNorm Im2Col Col2Im PixelShuffle PixelUnshuffle
    MaxPool2DWithIndices MaxPool3DWithIndices AdaptiveMaxPool2D AdaptiveMaxPool3D
    AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D
    ReflectionPad1D ReflectionPad2D ReflectionPad3D
    ReplicationPad1D ReplicationPad2D ReplicationPad3D
    UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D UpsampleNearestExact2D
    UpsampleLinear1D UpsampleBilinear2D UpsampleBicubic2D UpsampleTrilinear3D
""")

LAYER_NORMS = _family("NativeLayerNorm FusedRmsNorm")
BATCH_NORMS = _family("NativeBatchNorm CudnnBatchNorm MiopenBatchNorm")
ATTENTION = _family("""
    ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention
    ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention
""")

# The saved names of the two factors, which are the last two operands.
MATMULS = {
    "Mm": ("self", "mat2"),
    "Addmm": ("mat1", "mat2"),
    "Bmm": ("self", "mat2"),
    "Baddbmm": ("batch1", "batch2"),
    "Mv": ("self", "vec"),
}

# Ops that fit their operand to the data without an edge to show it.
DATA_SHAPED = _family("""
    Embedding EmbeddingBag Index IndexSelect Gather Take MaskedSelect Scatter Expand Repeat
    NllLoss NllLoss2D MultiMarginLoss MultilabelMarginLoss CtcLoss
""")
DISTANCES = _family("MseLoss SmoothL1Loss HuberLoss Dist")
LAYERS = {*MATMULS, *LAYER_NORMS, *BATCH_NORMS, "NativeGroupNorm", "Convolution"}
SUMS = _family("Add Sub Stack Cat")
