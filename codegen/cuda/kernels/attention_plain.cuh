// Attention in FP32 without tensor cores, for any types and any head size. A warp takes a token, and a lane every 32nd
// element of its head.

constexpr int SHARE = (HEAD_SIZE + WARP - 1) / WARP;
typedef Values<SHARE> Head;

template <Type T> DEVICE Head load_head(const char *buffer, Index start) {
    return each<SHARE>([&](int i) {
        int element = i * WARP + lane_index();
        return element < HEAD_SIZE ? load<T, 1>(buffer, start + element).at[0] : 0.f;
    });
}

template <Type T> DEVICE Head load_head(const char *buffer, Index row, int width, int head) {
    return load_head<T>(buffer, row * width + head * HEAD_SIZE);
}

template <Type T> DEVICE void store_head(char *buffer, Index row, int width, int head, Head x) {
#pragma unroll
    for (int i = 0; i < SHARE; i++)
        if (buffer && i * WARP + lane_index() < HEAD_SIZE)
            store<T>(buffer, row * width + head * HEAD_SIZE + i * WARP + lane_index(), number(x.at[i]));
}

DEVICE float dot(Head a, Head b) {
    float total = 0;
    fold_all_into<Sum>(total, mul(a, b));
    return fold_lanes<Sum>(total);
}

DEVICE Head add_scaled(Head sum, float factor, Head x) {
    return each<SHARE>([&](int i) { return fmaf(factor, x.at[i], sum.at[i]); });
}

template <Type T, class Located> DEVICE Head load_decoded(Frame f, const Located &t, Slot slot, Index start) {
    return mul(load_head<T>(f[slot], start), spread<SHARE>(number(t.scale_at(f, start))));
}

template <class Located> DEVICE void attend(Frame f, const Located &t) {
    for (int resident = warp_index(); resident < t.count; resident += WARPS) {
        Head q = load_head<Q_TYPE>(f[Q], t.query_at(resident)), sum = {};
        float top = LOWEST_SCORE, total = 0;
        for (int key = t.begin_of(resident); key < t.end_of(resident); key++) {
            Term term = {};
            if constexpr (MASKED)
                term = t.template term<false>(f, t.head, resident, key);
            if (term.hides())
                continue;
            float score = term.applied_to(score_of(dot(q, load_decoded<K_TYPE>(f, t, K, t.key_at(key)))));
            float new_top = fmaxf(top, score), correction = expf(top - new_top), weight = expf(score - new_top);
            float kept = weight;
            if constexpr (DROPOUT != 0)
                kept *= dropout_of(f, t.start + t.first + resident, t.head, key);
            sum = add_scaled(mul(sum, spread<SHARE>(number(correction))), kept,
                             load_decoded<V_TYPE>(f, t, V, t.value_at(key)));
            total = total * correction + weight;
            top = new_top;
        }
#pragma unroll
        for (int i = 0; i < SHARE; i++)
            if (i * WARP + lane_index() < HEAD_SIZE)
                t.put(f, resident, i * WARP + lane_index(), number(sees_none(total) ? 0 : sum.at[i] / total));
        if (lane_index() == 0)
            t.put_lse(f, resident, sees_none(total) ? 0 : top + logf(total));
    }
}

template <class Visit> DEVICE void for_resident(const Tokens &t, Visit visit) {
    for (int resident = warp_index(); resident < t.count; resident += WARPS)
        visit(resident, t.start + t.first + resident, t.streamed_start + t.begin_of(resident),
              t.streamed_start + t.end_of(resident));
}

DEVICE void attend_grad_queries(Frame f, const Tokens &t) {
    for_resident(t, [&](int resident, Index row, Index begin, Index end) {
        if constexpr (HAS_DBIAS)
            t.clear_bias_slopes(f, resident, t.begin_of(resident), t.end_of(resident));
        Head q = load_head<Q_TYPE>(f[Q], row, WIDTH, t.head), dy = load_head<DY_TYPE>(f[DY], row, WIDTH, t.head),
             dq = {};
        float delta = dot(dy, load_head<Y_TYPE>(f[Y], row, WIDTH, t.head));
        float lse = load<F32, 1>(f[LSE], row * HEADS + t.head).at[0];
        for (Index key = begin; key < end; key++) {
            const int position = (int)(key - t.streamed_start);
            const Term term = t.term<false>(f, t.head, resident, position);
            float bias_slope = 0;
            if (!term.hides()) {
                Head k = load_head<K_TYPE>(f[K], key, KV_WIDTH, t.head / SHARING);
                float score = score_of(dot(q, k)), weight = expf(term.applied_to(score) - lse),
                      along = dot(dy, load_head<V_TYPE>(f[V], key, KV_WIDTH, t.head / SHARING));
                along *= dropout_of(f, row, t.head, position);
                dq = add_scaled(dq, slope_of(score, weight, along, delta), k);
                bias_slope = weight * (along - delta);
            }
            if (HAS_DBIAS && lane_index() == 0)
                t.put_bias_slope(f, resident, position, bias_slope);
        }
        store_head<DQ_TYPE>(f[DQ], row, WIDTH, t.head, dq);
        if (lane_index() == 0)
            store<F32>(f[DELTA], row * HEADS + t.head, number(delta));
    });
}

DEVICE void attend_grad_keys(Frame f, const Tokens &t) {
    for_resident(t, [&](int resident, Index row, Index begin, Index end) {
        Head k = load_head<K_TYPE>(f[K], row, KV_WIDTH, t.head), v = load_head<V_TYPE>(f[V], row, KV_WIDTH, t.head);
        Head dk = {}, dv = {};
        for (int head = t.head * SHARING; head < (t.head + 1) * SHARING; head++)
            for (Index query = begin; query < end; query++) {
                const Term term = t.term<true>(f, head, resident, (int)(query - t.streamed_start));
                if (term.hides())
                    continue;
                Head q = load_head<Q_TYPE>(f[Q], query, WIDTH, head),
                     dy = load_head<DY_TYPE>(f[DY], query, WIDTH, head);
                float score = score_of(dot(q, k)),
                      weight = expf(term.applied_to(score) - load<F32, 1>(f[LSE], query * HEADS + head).at[0]);
                float delta = load<F32, 1>(f[DELTA], query * HEADS + head).at[0];
                float factor = dropout_of(f, query, head, row - t.start);
                dk = add_scaled(dk, slope_of(score, weight, dot(dy, v) * factor, delta), q);
                dv = add_scaled(dv, weight * factor, dy);
            }
        store_head<DK_TYPE>(f[DK], row, KV_WIDTH, t.head, dk);
        store_head<DV_TYPE>(f[DV], row, KV_WIDTH, t.head, dv);
    });
}
