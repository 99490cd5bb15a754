// From a token's projections to the inputs of the delta rule. The includer declares `history`.

INPUT(1, projected);
INPUT(2, taps);   // [channel][4], oldest first
INPUT(3, rates);  // ssm_a for each head, then ssm_dt

float input_before(uint token, const uint age, uint channel) {
    const uint position = STEP(position) + token;
    return age <= token      ? PROJECTED(token - age, input_column(channel))
           : age <= position ? HISTORY(position - age, channel)
                             : 0.0;
}

float convolved(uint token, uint channel) {
    vec4 inputs;
    UNROLLED(age, 4) inputs[3 - age] = input_before(token, age, channel);
    return silu(dot(inputs, VEC4(taps, channel)));
}

vec2 decay_and_beta(uint token, uint head) {
    const float alpha = PROJECTED(token, alpha_column(head)) + FLOAT(rates, VALUE_HEADS + head);
    const float softplus = mix(log(1.0 + exp(min(alpha, 20.0))), alpha, alpha > 20.0);
    return vec2(exp(FLOAT(rates, head) * softplus), SIGMOID(PROJECTED(token, beta_column(head))));
}

// From (q . q, k . k, k . q): the factors that give q length 1 / sqrt(SIZE) and k length 1, and k . q after them.
vec3 unit_factors(vec3 products) {
    const vec2 factors = vec2(inversesqrt(float(SIZE)), 1.0) / max(sqrt(products.xy), p.epsilon);
    return vec3(factors, products.z * factors.x * factors.y);
}
