/* cuBLAS and cuBLASLt. Each product counts as one launch, although the real library may split it into several. */
#include "standin.h"

LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasStrsm_v2)
LAUNCHES(cublasStrsmBatched)
LAUNCHES(cublasLtMatmul)

CREATES_HANDLE(cublasCreate_v2)
ANSWERS_FOR_HANDLE(cublasGetMathMode, 0)
ANSWERS_FOR_HANDLE(cublasGetPointerMode_v2, 0)
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasSetSmCountTarget)

CREATES_HANDLE(cublasLtMatmulDescCreate)
CREATES_HANDLE(cublasLtMatmulPreferenceCreate)
CREATES_HANDLE(cublasLtMatrixLayoutCreate)
DOES_NOTHING(cublasLtMatmulDescSetAttribute)
DOES_NOTHING(cublasLtMatmulDescDestroy)
DOES_NOTHING(cublasLtMatmulPreferenceSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceDestroy)
DOES_NOTHING(cublasLtMatrixLayoutSetAttribute)
DOES_NOTHING(cublasLtMatrixLayoutDestroy)

/* There is always one algorithm, whose description the caller only hands back. */
API(cublasLtMatmulAlgoGetHeuristic, (void *handle, void *operation, void *a, void *b, void *c, void *d,
                                     void *preference, int requested, void *algorithms, int *found)) {
  *found = 1;
  return SUCCESS;
}
