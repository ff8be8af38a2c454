// The PTX that ptx.cpp has, with underscores for dots. A kernel with any other doesn't compile.
#define INSTRUCTIONS(EACH)                                 \
  EACH(cp_async_ca_shared_global)                          \
  EACH(cp_async_cg_shared_global)                          \
  EACH(cp_async_commit_group)                              \
  EACH(cp_async_wait_group)                                \
  EACH(cvt_rna_tf32_f32)                                   \
  EACH(dp4a_s32_s32)                                       \
  EACH(dp4a_u32_s32)                                       \
  EACH(mma_sync_aligned_m8n8k16_row_col_s32_s8_s8_s32)     \
  EACH(mma_sync_aligned_m8n8k16_row_col_s32_u8_s8_s32)     \
  EACH(mma_sync_aligned_m8n8k16_row_col_s32_s8_u8_s32)     \
  EACH(mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32)    \
  EACH(mma_sync_aligned_m16n8k32_row_col_s32_u8_s8_s32)    \
  EACH(mma_sync_aligned_m16n8k32_row_col_s32_s8_u8_s32)    \
  EACH(ldmatrix_sync_aligned_m8n8_x4_shared_b16)           \
  EACH(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16)     \
  EACH(mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32)   \
  EACH(mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32)  \
  EACH(mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32) \
  EACH(mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32)
